"""The two examples of docs/baseline.md: against a mock PLC, and an FMU that is compiled here."""

import asyncio
import shutil
import socket
import subprocess
import threading
import zipfile
from pathlib import Path

import fmpy
import numpy as np
import pytest
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

import simple_rl
from tests.docs.pages import blocks
from tests.docs.test_examples import commands
from tests.support import PLANT, ROOT, command, rows

DESCRIPTION = """<fmiModelDescription fmiVersion="2.0" modelName="block" guid="0">
<CoSimulation modelIdentifier="block"/>
<ModelVariables>
<ScalarVariable name="power" valueReference="0" causality="input"><Real start="0"/></ScalarVariable>
<ScalarVariable name="temperature" valueReference="1" causality="output"><Real/></ScalarVariable>
</ModelVariables>
<ModelStructure>
<Outputs><Unknown index="2"/></Outputs><InitialUnknowns><Unknown index="2"/></InitialUnknowns>
</ModelStructure>
</fmiModelDescription>"""


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
    monkeypatch.chdir(tmp_path)


def documented(name):
    found = [x for language, text in blocks("baseline") if language == "sh" for x in commands(text)]
    return [words for words in found if f"docs/examples/{name}.py" in " ".join(words)]


@pytest.fixture
def plc():
    """On the loopback address. Its tank moves on with each write of the valve."""
    remote, ready, stop, loop = [], threading.Event(), asyncio.Event(), asyncio.new_event_loop()

    async def act(function, start, address, count, registers, values):
        if function == 5 and values:
            remote.append(bool(values[0]))
        if function == 6 and values:
            registers[0] += round(0.1 * (values[0] - registers[0]))

    async def serve():
        bits = [SimData(0, values=False, datatype=DataType.BITS)]
        words = [SimData(0, values=[4000, 5500, 5000], datatype=DataType.REGISTERS)]
        device = SimDevice(1, (bits, bits, words, words), action=act)
        server = ModbusTcpServer(device, address=("127.0.0.1", port))
        await server.serve_forever(background=True)
        ready.set()
        await stop.wait()
        await server.shutdown()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    thread = threading.Thread(target=loop.run_until_complete, args=[serve()], daemon=True)
    thread.start()
    assert ready.wait(20)
    yield port, remote
    loop.call_soon_threadsafe(stop.set)
    thread.join()


@pytest.mark.slow
def test_a_plant_behind_modbus(plc):
    [words], (port, remote) = documented("modbus"), plc
    local = f"--set=Env.kwargs={{'host': '127.0.0.1', 'port': {port}}}", "--set=Env.period=0.002"
    command(*words, *local, f"--config={PLANT}", "--steps=300", "--output-dir=run")
    [episode] = simple_rl.load_episodes("run")
    assert episode.observations[-1] == pytest.approx([55, 55], abs=3)
    assert remote == [True, False]


@pytest.mark.slow
def test_an_fmu_is_carried_over_to_a_rig():
    library = f"block{fmpy.sharedLibraryExtension}"
    source = Path(__file__).with_name("block.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    with zipfile.ZipFile("block.fmu", "w") as fmu:
        fmu.writestr("modelDescription.xml", DESCRIPTION)
        fmu.write(library, f"binaries/{fmpy.platform}/{library}")
    simulated, real = documented("fmu")
    command(*simulated, f"--config={PLANT}", "--set=Cloning.steps=0")
    command(*real)
    returns = [x["return"] for x in rows(Path("runs/rig"), "collect")]
    assert np.mean(returns[:2]) > rows(Path("runs/block"), "collect")[0]["return"] / 2
    assert rows(Path("runs/rig"), "eval")[0]["return"] > np.mean(returns[:2])
