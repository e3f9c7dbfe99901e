"""A tank behind Modbus TCP, and the PI controller that it already has.

Holding registers 0, 1 and 2 are the level, its setpoint and the inlet valve, in hundredths of a
percent. The PLC keeps its own interlocks, and falls back on its own loop when coil 0 is cleared.
"""

import gymnasium
import numpy as np
from pymodbus.client import ModbusTcpClient

LEVEL, VALVE, REMOTE = 0, 2, 0


class Tank(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 100, (2,))  # The level and its setpoint.
    action_space = gymnasium.spaces.Box(0, 100, (1,))

    def __init__(self, host, port=502):
        self.plc = ModbusTcpClient(host, port=port, timeout=1, retries=0)

    def reset(self, *, seed=None, options=None):
        """A running plant is not reset: this only takes control of it."""
        checked(self.plc.write_coil(REMOTE, True))
        return self.read(), {}

    def step(self, action):
        checked(self.plc.write_register(VALVE, round(100 * float(action[0]))))
        level, setpoint = observation = self.read()
        return observation, -abs(level - setpoint), False, False, {}

    def read(self):
        registers = checked(self.plc.read_holding_registers(LEVEL, count=2)).registers
        return np.float32(registers) / 100

    def close(self):
        if self.plc.connected:
            self.plc.write_coil(REMOTE, False)
        self.plc.close()


def checked(response):
    if response.isError():
        raise OSError(f"the PLC refused: {response}")
    return response


class PI:
    """In velocity form, from the action that was applied, so that it takes over without a bump."""

    def reset(self):
        self.error = None

    def __call__(self, observation, applied=(50.0,)):
        error = observation[1] - observation[0]
        change, self.error = error - (error if self.error is None else self.error), error
        return applied[0] + 1.0 * change + 0.05 * error
