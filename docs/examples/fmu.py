"""An FMU as the simulator of a heated block, and a stand-in for the rig that it describes."""

import shutil

import fmpy
import gymnasium
import numpy as np
from fmpy.fmi2 import FMU2Slave

PERIOD = 1.0  # Seconds of simulated time.


class Block(gymnasium.Env):
    """The FMU, for co-simulation, has the input `power` and the output `temperature`."""

    observation_space = gymnasium.spaces.Box(0, 100, (2,))  # The temperature and its setpoint.
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, path="block.fmu", efficiency=1.0):
        description = fmpy.read_model_description(path)
        self.references = {x.name: [x.valueReference] for x in description.modelVariables}
        self.folder, self.efficiency = fmpy.extract(path), efficiency
        self.fmu = FMU2Slave(
            guid=description.guid,
            unzipDirectory=self.folder,
            modelIdentifier=description.coSimulation.modelIdentifier,
        )
        self.fmu.instantiate()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fmu.reset()
        self.fmu.setupExperiment(startTime=0.0)
        self.fmu.enterInitializationMode()
        self.fmu.exitInitializationMode()
        self.steps, self.setpoint = 0, self.np_random.uniform(30, 60)
        return self.read(), {}

    def step(self, action):
        self.fmu.setReal(self.references["power"], [self.efficiency * float(action[0])])
        self.fmu.doStep(self.steps * PERIOD, PERIOD)
        self.steps += 1
        temperature, setpoint = observation = self.read()
        return observation, -abs(temperature - setpoint), False, self.steps >= 50, {}

    def read(self):
        return np.float32([*self.fmu.getReal(self.references["temperature"]), self.setpoint])

    def close(self):
        self.fmu.freeInstance()
        shutil.rmtree(self.folder)


def rig(path="block.fmu"):
    """Put the real one here. Its heater is weaker than the simulator believes."""
    return Block(path, efficiency=0.75)
