"""Searches the policy's learning rate with Optuna, and drops trials that fall behind.

python docs/examples/search.py
"""

import optuna

import simple_rl


def search(trials=10, folder="runs/search", bindings=()):
    def objective(trial):
        def report(epoch, score):
            if score is not None:
                trial.report(score, epoch)
            return trial.should_prune()

        rate = trial.suggest_float("rate", 1e-4, 1e-2, log=True)
        status = simple_rl.train(
            config=["pendulum"],
            output_dir=f"{folder}/rate-{rate}",
            bindings=[f"policy/Optimizer.learning_rate = {rate}", *bindings],
            callback=report,
        )
        if status["state"] != "finished":
            raise optuna.TrialPruned
        return status["eval_return"]

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner())
    study.optimize(objective, n_trials=trials)
    return study


if __name__ == "__main__":
    print(search().best_params)
