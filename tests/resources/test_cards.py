"""What is read of a machine's cards, against stand-ins for NVML and for CUDA's driver."""

import subprocess
from unittest import mock

import psutil
import pynvml
import pytest

from packtune.hyperparameters.values import GIB
from packtune.resources.machines import cards, nodes
from packtune.resources.machines.cuda_numbering import uuids_by_number
from packtune.resources.machines.nodes import NOMINAL_CARD, this_machine
from tests.resources import nvml
from tests.resources.nvml import Device, instance

NOT_SUPPORTED, LOST = pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_GPU_IS_LOST
SLOW_ID, FAST_ID = (f"GPU-{d * 8}-{d * 4}-{d * 4}-{d * 4}-{d * 12}" for d in "ab")
SLOW = Device(SLOW_ID, "Tesla T4", 16 * GIB, (7, 5), load=10)
FAST = Device(FAST_ID, "NVIDIA H100 80GB HBM3", 80 * GIB, (9, 0), load=90)
# It numbers FAST before SLOW, as CUDA does by default.
CUDA_DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return getenv("CUDA_IS_BROKEN") ? 999 : 0; }
int cuDeviceGetCount(int *count) { *count = 2; return getenv("CUDA_VISIBLE_DEVICES") != 0; }
int cuDeviceGet(int *device, int number) { *device = 10 + number; return 0; }
int cuDeviceGetUuid(char *id, int device) { return !memset(id, device == 10 ? 0xbb : 0xaa, 16); }
"""


@pytest.fixture(scope="module")
def cuda_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=CUDA_DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def machine_with(monkeypatch, cuda_driver):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_driver))
    monkeypatch.setattr(nodes, "mps_runs", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def machine_with(*devices, **variables):
        nvml.install(monkeypatch, devices)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return this_machine()

    yield machine_with
    uuids_by_number.cache_clear()


def facts(node):
    return node.gpus, node.gpu_memory, node.capability


@pytest.mark.parametrize(("mps", "exclusive"), [(False, True), (True, False)])
def test_a_machine_has_the_facts_of_its_weakest_visible_card(
    machine_with, monkeypatch, mps, exclusive
):
    monkeypatch.setattr(nodes, "mps_runs", lambda: mps)
    devices = [
        Device(f"GPU-{n}", memory=(n + 1) * GIB, capability=(7 + n, 5), mode=3 * (n == 2))
        for n in range(3)
    ]
    machine = machine_with(*devices, CUDA_VISIBLE_DEVICES="1,2", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert facts(machine) == (2, 2 * GIB, 8.5)
    assert machine.exclusive == exclusive


@pytest.mark.parametrize("code", ["NO_PERMISSION", "FUNCTION_NOT_FOUND", "UNKNOWN"])
@pytest.mark.parametrize("call", nvml.QUESTIONS)
def test_a_question_that_fails_costs_only_its_answer(machine_with, call, code):
    machine = machine_with(Device("GPU-0", fails={call: getattr(pynvml, f"NVML_ERROR_{code}")}))
    assert machine.gpus == 1
    assert machine.gpu_memory == (NOMINAL_CARD if call == "GetMemoryInfo" else 80 * GIB)
    assert machine.capability == (None if call == "GetCudaComputeCapability" else 8.0)
    assert machine.accelerator == (None if call == "GetName" else "A100")
    assert not machine.exclusive
    assert cards.card_load("0") == (None if call == "GetUtilizationRates" else 0.5)


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetCount"])
def test_a_driver_that_fails_has_no_cards(machine_with, monkeypatch, call):
    assert machine_with(FAST).gpus == 1
    monkeypatch.setattr(pynvml, call, mock.Mock(side_effect=pynvml.NVMLError(LOST)))
    assert (this_machine().gpus, cards.card_load("0")) == (0, None)


def test_a_name_that_is_no_text_is_unknown(machine_with):
    garbled = UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid start byte")
    machine = machine_with(Device("GPU-0", fails={"GetName": garbled}))
    assert (*facts(machine), machine.accelerator) == (1, 80 * GIB, 8.0, None)


@pytest.mark.parametrize("calls", [["GetHandleByIndex"], nvml.QUESTIONS], ids=["before", "after"])
def test_a_lost_card_is_left_out_and_those_behind_it_stay(machine_with, calls):
    lost = Device("GPU-1", fails=dict.fromkeys(calls, LOST))
    assert facts(machine_with(FAST, lost, SLOW)) == (2, 16 * GIB, 7.5)


def test_a_card_with_no_memory_of_its_own_has_the_hosts(machine_with):
    unified = Device("GPU-0", "NVIDIA GB10", fails={"GetMemoryInfo": NOT_SUPPORTED})
    assert machine_with(unified).gpu_memory == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("listed", "memory"), [(None, 20), ("0", 20), ("MIG-b", 10), ("MIG-GPU-0/2/0", 5)]
)
def test_a_mig_instance_has_its_own_memory_and_its_cards_capability(machine_with, listed, memory):
    card = Device("GPU-0", instances=[instance("MIG-a", 20 * GIB), instance("MIG-b", 10 * GIB)])
    card.instances.append(instance("MIG-GPU-0/2/0", 5 * GIB))
    variables = {"CUDA_VISIBLE_DEVICES": listed} if listed else {}
    assert facts(machine_with(card, **variables)) == (1, memory * GIB, 8.0)
    assert cards.card_load(listed or "0") is None


@pytest.mark.parametrize(
    ("listed", "memories"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("1, 0", [80, 16]),
        ("1,2,0", [80]),
        (f"{FAST_ID},{SLOW_ID}", [80, 16]),
        ("GPU-bb", [80]),
        ("GPU-", []),
    ],
)
def test_the_visible_list_is_read_as_cuda_reads_it(machine_with, listed, memories):
    machine_with(SLOW, FAST, CUDA_VISIBLE_DEVICES=listed, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert [card.memory / GIB for card in cards.visible_cards()] == memories


@pytest.mark.parametrize(
    ("order", "meant"), [({}, FAST), ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, SLOW)]
)
def test_a_number_means_the_card_that_cuda_gives_it(machine_with, order, meant):
    assert machine_with(SLOW, FAST, CUDA_VISIBLE_DEVICES="0", **order).gpu_memory == meant.memory
    assert cards.card_load("0") == meant.load / 100


def test_where_cuda_does_not_say_a_number_may_mean_the_weakest_card(machine_with):
    machine = machine_with(FAST, SLOW, CUDA_VISIBLE_DEVICES="0", CUDA_IS_BROKEN="1")
    assert facts(machine) == (1, 16 * GIB, 7.5)
    assert (cards.card_load("0"), cards.card_load(FAST_ID)) == (None, 0.9)


def test_a_card_of_another_machine_has_no_load(machine_with):
    machine_with(SLOW)
    assert (cards.card_load(SLOW_ID), cards.card_load(FAST_ID)) == (0.1, None)


def test_cuda_is_not_started_for_equal_cards(machine_with):
    machine_with(Device("GPU-0"), Device("GPU-1", load=20), CUDA_VISIBLE_DEVICES="1")
    assert cards.card_load("1") == 0.2
    assert uuids_by_number.cache_info().misses == 0


PRODUCTS = [
    *(
        "Tesla K80",
        "Tesla T4",
        "Tesla P100-PCIE-16GB",
        "Tesla V100-SXM2-16GB",
        "Tesla V100S-PCIE-32GB",
    ),
    *("NVIDIA A10G", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "A100-SXM4-40GB"),
    *("NVIDIA L4", "NVIDIA L40S", "NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL", "NVIDIA H20-3e"),
    *("NVIDIA H200", "NVIDIA B200", "NVIDIA GH200 480GB", "NVIDIA GB200", "NVIDIA GB10"),
    *("NVIDIA RTX A6000", "NVIDIA RTX 6000 Ada Generation", "Quadro RTX 8000", "Quadro P2000"),
    *("NVIDIA RTX PRO 6000 Blackwell Server Edition", "NVIDIA T1000 8GB", "NVIDIA TITAN RTX"),
    *("NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 3080 Ti Laptop GPU", "GeForce GTX 1080 Ti"),
    *("TITAN V", "TITAN X (Pascal)", "NVIDIA TITAN Xp", "GRID A100D-40C", "NVIDIA A10-24Q"),
    *("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "A100-SXM4-40GB MIG 1g.5gb", "Orin (nvgpu)"),
    *("NVIDIA Thor", "NVIDIA Graphics Device"),
]


@pytest.mark.parametrize("product", PRODUCTS)
def test_the_accelerator_type_is_the_one_that_ray_gives_the_node(
    machine_with, monkeypatch, product
):
    """Ray goes by the first card on the bus, even if that is hidden."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Ray
    from ray._private.thirdparty import pynvml as rays_nvml

    devices = [Device("GPU-0", product), FAST]
    nvml.install(monkeypatch, devices, rays_nvml)
    expected = Ray.get_current_node_accelerator_type()
    assert expected
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert machine_with(*devices).accelerator == expected
    assert machine_with(*devices, CUDA_VISIBLE_DEVICES=FAST_ID).accelerator == expected
