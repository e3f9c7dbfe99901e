/* FMI 2.0 for co-simulation: 10 s * dT/dt = 20 + 80 * power - T. Only what FMPy calls is real. */
#include <stdlib.h>

typedef struct { double values[2]; } Block; /* The power and the temperature. */

int fmi2Reset(Block *block) {
    block->values[0] = 0;
    block->values[1] = 20;
    return 0;
}

Block *fmi2Instantiate(void) {
    Block *block = malloc(sizeof *block);
    fmi2Reset(block);
    return block;
}

void fmi2FreeInstance(Block *block) { free(block); }

int fmi2SetReal(Block *block, const unsigned *references, size_t count, const double *values) {
    for (size_t n = 0; n < count; n++) block->values[references[n]] = values[n];
    return 0;
}

int fmi2GetReal(Block *block, const unsigned *references, size_t count, double *values) {
    for (size_t n = 0; n < count; n++) values[n] = block->values[references[n]];
    return 0;
}

int fmi2DoStep(Block *block, double time, double step, int final) {
    block->values[1] += step / 10 * (20 + 80 * block->values[0] - block->values[1]);
    return 0;
}

#define IDLE(name) int fmi2##name(void) { return 0; }
IDLE(GetTypesPlatform) IDLE(GetVersion) IDLE(SetDebugLogging) IDLE(SetupExperiment)
IDLE(EnterInitializationMode) IDLE(ExitInitializationMode) IDLE(Terminate)
IDLE(GetInteger) IDLE(GetBoolean) IDLE(GetString) IDLE(SetInteger) IDLE(SetBoolean) IDLE(SetString)
IDLE(GetFMUstate) IDLE(SetFMUstate) IDLE(FreeFMUstate) IDLE(SerializedFMUstateSize)
IDLE(SerializeFMUstate) IDLE(DeSerializeFMUstate) IDLE(GetDirectionalDerivative)
IDLE(SetRealInputDerivatives) IDLE(GetRealOutputDerivatives) IDLE(CancelStep)
IDLE(GetStatus) IDLE(GetRealStatus) IDLE(GetIntegerStatus) IDLE(GetBooleanStatus)
IDLE(GetStringStatus)
