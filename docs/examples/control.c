/* Reads observations from standard input, and prints an action for each.
 * cc control.c policy.c -lm */
#include <stdio.h>
#include "policy.h"

int main(void) {
    float state[POLICY_STATE] = {0}, seen[POLICY_OBSERVATIONS], action[POLICY_ACTIONS];
    for (;;) {
        for (int i = 0; i < POLICY_OBSERVATIONS; i++)
            if (scanf("%f", &seen[i]) != 1) return 0;
        if (policy_act(state, seen, action)) fputs("a bad reading: holding still\n", stderr);
        printf("%g\n", (double)action[0]);
    }
}
