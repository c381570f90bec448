"""Cards' names as nvidia-smi, shops and people write them."""

import pytest

import autosplit
from autosplit import AutosplitError
from autosplit.common.units import MIB
from autosplit.hardware import find_machine
from autosplit.hardware.catalogue import about_unknown_cards, card_of_size
from autosplit.hardware.names import is_same_model
from autosplit.hardware.products import PRODUCTS


def read(text):
    return [(card.name, card.total_bytes // MIB) for card in find_machine(text).cards]


@pytest.mark.parametrize(
    ("text", "name", "total"),
    [
        ("P40 24GB", "Tesla P40", 23040),
        ("p4024g", "Tesla P40", 23040),
        ("P40 24576MiB", "Tesla P40", 24576),
        ("rtx30608g", "RTX 3060", 8192),
        ("T4 16GB", "Tesla T4", 15360),
        ("T4 15GB", "Tesla T4", 15360),
        ("L40S 48GB", "L40S", 46068),
        ("L40", "L40", 46068),
        ("A10G", "A10G", 23028),
        ("A10 24G", "A10", 23028),
        ("RTX 3060 (12GB)", "RTX 3060", 12288),
        ("RTX 3060 [8 GB]", "RTX 3060", 8192),
        ("12GB 3060", "RTX 3060", 12288),
        ("RTX\u00a03090 24 Go", "RTX 3090", 24576),
        ("RTX_4060_Ti_16GB", "RTX 4060 Ti", 16380),
        ("NVIDIA H100 80GB HBM3", "H100 SXM", 81559),
        ("NVIDIA H100 PCIe", "H100 PCIe", 81559),
        ("NVIDIA H100 80GB PCIe 5.0 x16", "H100 PCIe", 81559),
        ("H100 SXM5", "H100 SXM", 81559),
        ("NVIDIA H100 NVL", "H100 NVL", 95830),
        ("H100", "H100", 81559),
        ("NVIDIA H200 NVL 141GB", "H200 NVL", 143771),
        ("NVIDIA H20-3e", "H20", 143771),
        ("NVIDIA GH200 480GB", "GH200", 97871),
        ("B200 180GB", "B200", 183359),
        ("NVIDIA B300 SXM6 AC", "B300", 275040),
        ("NVIDIA A100-SXM4-80GB", "A100 SXM", 81920),
        ("NVIDIA A100 80GB PCIe", "A100", 81920),
        ("NVIDIA A100-PCIE-40GB", "A100", 40960),
        ("NVIDIA A800 40GB Active", "A800", 40960),
        ("Tesla V100-PCIE-32GB", "Tesla V100", 32768),
        ("Tesla V100-SXM2-16GB", "Tesla V100", 16384),
        ("Tesla V100S-PCIE-32GB", "Tesla V100S", 32768),
        ("Tesla M40 24GB", "Tesla M40", 23040),
        ("RTX PRO 6000 Blackwell", "RTX PRO 6000", 97887),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000", 97887),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q", 97887),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server", 97887),
        ("RTX 6000 Pro", "RTX PRO 6000", 97887),
        ("NVIDIA RTX PRO 5000 72GB Blackwell", "RTX PRO 5000", 73415),
        ("NVIDIA RTX 6000D", "RTX PRO 6000 D", 85651),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", 49140),
        ("NVIDIA RTX 4000 SFF Ada Generation", "RTX 4000 SFF Ada", 20475),
        ("NVIDIA RTX 5000 Ada Generation Laptop GPU", "RTX 5000 Ada Laptop", 16376),
        ("Quadro RTX 6000", "Quadro RTX 6000", 24576),
        ("RTX 8000", "Quadro RTX 8000", 49152),
        ("PNY NVIDIA Quadro RTX A6000 48GB GDDR6 ECC", "RTX A6000", 49140),
        ("NVIDIA TITAN RTX", "Titan RTX", 24576),
        ("NVIDIA TITAN Xp", "Titan Xp", 12288),
        ("TITAN X (Pascal)", "Titan X Pascal", 12288),
        ("GeForce GTX TITAN X", "Titan X Maxwell", 12288),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop", 16376),
        ("4090 mobile", "RTX 4090 Laptop", 16376),
        ("RTX 4090M", "RTX 4090 Laptop", 16376),
        ("GeForce RTX 2070 with Max-Q Design", "RTX 2070 Laptop", 8192),
        ("RTX 4050", "RTX 4050 Laptop", 6141),
        ("NVIDIA GeForce RTX 4090 D", "RTX 4090 D", 24564),
        ("5090D", "RTX 5090 D", 32607),
        ("NVIDIA GeForce RTX 5090 D v2", "RTX 5090 D V2", 24455),
        ("2060S", "RTX 2060 Super", 8192),
        ("4070tis", "RTX 4070 Ti Super", 16376),
        ("4070 Super Ti", "RTX 4070 Ti Super", 16376),
        ("4070tisuper16g", "RTX 4070 Ti Super", 16376),
        ("4090 48GB", "RTX 4090", 49140),
        ("4090D 48G", "RTX 4090 D", 49140),
        ("3080 20GB", "RTX 3080", 20480),
        ("2080 Ti 22GB (modded)", "RTX 2080 Ti", 22528),
        ("RTX 3090 49152MB", "RTX 3090", 49152),
        ("NVIDIA P102-100 10GB", "P102-100", 10240),
        ("NVIDIA CMP 90HX", "CMP 90HX", 10240),
        ("CMP 100-210", "CMP 100-210", 16384),
        ("ASUS TUF Gaming GeForce RTX 4070 Ti SUPER 16GB GDDR6X OC", "RTX 4070 Ti Super", 16376),
        ("ASUS Dual GeForce RTX\u2122 3060 V2 OC Edition 12GB GDDR6", "RTX 3060", 12288),
        ("MSI GeForce RTX 3060 Ventus 2X", "RTX 3060", 12288),
        ("MSI RTX 3060 Ventus 2X 12G OC, 12GB GDDR6, 192-bit, HDMI/DP, PCIe 4.0 x16", "RTX 3060", 12288),
        ("MSI GeForce RTX 4090 GAMING X TRIO 24G", "RTX 4090", 24564),
        ("Inno3D GeForce RTX 4090 X3", "RTX 4090", 24564),
        ("EVGA GeForce RTX 3090 FTW3 Ultra Gaming", "RTX 3090", 24576),
        ("TUF-RTX3060-O12G-GAMING", "RTX 3060", 12288),
        ("RTX 3090 PCIe x16", "RTX 3090", 24576),
        ("RTX309024 GB", "RTX 3090", 24576),
        ("3060 8", "RTX 3060", 8192),
        ("5060ti16", "RTX 5060 Ti", 16311),
        ("a100-80", "A100", 81920),
        ("4060Ti/16GB", "RTX 4060 Ti", 16380),
        ("RTX 3060 12 gigs", "RTX 3060", 12288),
        ("\u201cRTX 3090 (NVLink)\u201d", "RTX 3090", 24576),
        ("Tesla V100-SXM2-32GB-LS", "Tesla V100", 32768),
        ("NVIDIA RTX 500 Ada Generation Laptop GPU", "RTX 500 Ada Laptop", 4094),
        ("NVIDIA GB200", "GB200", 189471),
        ("EVGA RTX 3090 FTW3, 24GB GDDR6X, iCX3 Technology, Metal Backplate, 24G-P5-3987-KR", "RTX 3090", 24576),
        ("GIGABYTE RTX 4060 Ti OC 16G Graphics Card, 3X WINDFORCE Fans, GV-N406TGAMING", "RTX 4060 Ti", 16380),
        ("ZOTAC RTX 3060 8GB GDDR6, IceStorm 2.0 Cooling, ZT-A30630E-10L, ZT-A30600H-10M", "RTX 3060", 8192),
        ("NVIDIA Corporation GA102 [GeForce RTX 3090] (rev a1)", "RTX 3090", 24576),
    ],
)
def test_one_card(text, name, total):
    assert read(text) == [(name, total)]


def test_every_product_can_be_named_and_is_found_again_by_its_name_and_total():
    for product in PRODUCTS:
        (card,) = find_machine(f"{product.name} {product.gigabytes}GB").cards
        assert (card.name, card.total_bytes, card.bandwidth) == (
            product.name,
            product.total_mib * MIB,
            product.bandwidth,
        )
        assert card_of_size(card.name, card.total_bytes) == card


def test_the_forms_of_a_data_centre_card_differ():
    cards = find_machine("H100 SXM,H100 PCIe,A100 SXM4 80GB,A100 PCIe 80GB").cards
    assert [(card.bandwidth, card.cores) for card in cards] == [
        (3350, 16896),
        (2000, 14592),
        (2039, 6912),
        (1935, 6912),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RTX 6000", "'Quadro RTX 6000 24GB', 'RTX 6000 Ada 48GB' or 'RTX PRO 6000 96GB'"),
        ("RTX 4000", "several cards"),
        ("Titan X", "several cards"),
        ("GTX Titan", "not a card"),
        ("3050", "several sizes"),
        ("RTX 3080 Laptop", "several sizes"),
        ("RTX 4090 16GB", "'RTX 4090 Laptop 16GB'"),
        ("H100 94GB", "'H100 NVL 94GB'"),
        ("2x3090 48GB", "not sold with 48 GB"),
        ("K80 24GB", "'Tesla K80 12GB'"),
        ("4090 Ti", "not a card"),
        ("3090 Super", "'RTX 3090 Ti 24GB'"),
        ("3090 Laptop", "not a card"),
        ("4080 D", "not a card"),
        ("A6000 Ada", "not a card"),
        ("Lenovo Legion RTX 4090", "'RTX 4090 Laptop 16GB'"),
        ("RTX 3060 12GB 8GB", "more than one size"),
        ("Legion Pro 7 RTX 4090 16GB GDDR6", "not a card"),
        ("Legion RTX 4080 16GB RAM", "not a card"),
        ("MSI Titan RTX 4090", "not a card"),
        ("GeForce GTX 980M", "not a card"),
        ("RTX 3090 sm_75", "not a card"),
        ("3090/3060", "Separate cards with commas"),
        ("2x(3090,3060)", "2x3090,2x3060"),
        ("3090,-12GB", "negative"),
        ("NVIDIA GeForce RTX 3060, 8", "a size or a count"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "only a part"),
        ("NVIDIA A10-12Q", "only a part"),
        ("all", "Leave it out"),
        ("cuda:0,cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("2x7,5GB", "7.5GB or 7GB,5GB"),
        ("dual 3090", "number of cards"),
        ("2x2060s", "plural"),
        ("7,5GB", "7.5GB or 7GB,5GB"),
        ("3090,23,5GB", "23.5GB"),
        ("RTX 3090 PCIe x8", "lanes"),
        ("RX Vega 64", "AMD"),
        ("2x7900", "'Radeon RX 7900 XT 20GB' or 'Radeon RX 7900 XTX 24GB'"),
        ("MI50", "several sizes"),
        ("Intel Arc A770 12GB", "not sold in that size"),
        ("Arc A310", "Intel"),
        ("M2 Ultra", "Apple"),
        ("DGX Spark", "unified memory"),
        ("NVIDIA GB10", "unified memory"),
        ("24GB Turing Ada", "more than one generation"),
        ("24GB sm_99", "compute capability"),
        ("NVIDIA GeForce RTX 3090, 1200 MiB", "or a second card"),
        ("name, memory.total [MiB]\nNVIDIA GeForce RTX 3090", "header"),
        ("name, memory.total [MiB]", "0 cards"),
        ("GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d)\n  MIG 1g.5gb      Device  0: (UUID: MIG-c6)", "MIG slices"),
    ],
)
def test_a_doubtful_name_gets_a_question(text, words):
    with pytest.raises(AutosplitError) as error:
        find_machine(text)
    assert words in str(error.value)


CSV = "NVIDIA GeForce RTX 3090, 24576 MiB\r\nNVIDIA GeForce RTX 4060 Ti, 16380 MiB\r\n"
LISTED = "GPU 0: NVIDIA GeForce RTX 3090 (UUID: GPU-8932f937-d72c)\nGPU 1: Tesla P40 (UUID: GPU-17aa0000-0000)\n"


@pytest.mark.parametrize(
    ("text", "totals"),
    [
        ("NVIDIA GeForce RTX 3090, 24576 MiB", [24576]),
        ("NVIDIA GeForce RTX 3090, 24576", [24576]),
        ("NVIDIA GeForce RTX 4090, 49140 MiB", [49140]),
        ("NVIDIA RTX 6000 Ada Generation, 46068 MiB", [46068]),
        ("0, NVIDIA GeForce RTX 3090, 580.65.06, 24576 MiB, 312 MiB, [N/A]", [24576]),
        ("NVIDIA RTX 7090, 49140 MiB", [49140]),
        (CSV, [24576, 16380]),
        (" ".join(CSV.split()), [24576, 16380]),
        (CSV.replace("\r\n", ", "), [24576, 16380]),
        (CSV.replace("\r\n", "; "), [24576, 16380]),
        (CSV.replace(", ", "\t"), [24576, 16380]),
        (CSV.splitlines(), [24576, 16380]),
        (f"name, memory.total [MiB]\n{CSV}", [24576, 16380]),
        (" ".join(f"name, memory.total [MiB] {CSV}".split()), [24576, 16380]),
        ("memory.total [MiB], name\n12288, NVIDIA GeForce RTX 3080", [12288]),
        ("memory.total [MiB]\n24576 MiB\n12288 MiB", [24576, 12288]),
        ("name\nNVIDIA GeForce RTX 3090\nTesla T4", [24576, 15360]),
        (LISTED, [24576, 23040]),
        (" ".join(LISTED.split()), [24576, 23040]),
        ("RTX 3060, 12GB", [12288]),
        ("RTX 3060,8GB", [8192]),
        ("4060ti,16GB", [16380]),
        ("RTX 3060, 12GB, RTX 3090, 24GB", [12288, 24576]),
        ("2x RTX 3090, 24GB", [24576, 24576]),
        ("RTX 4090, Laptop", [16376]),
        ("3090,12GB", [24576, 12288]),
        ("RTX 3090, 12GB", [24576, 12288]),
        ("3090,24GB", [24576, 24576]),
        ("4060ti16g,2GB", [16380, 2048]),
        ("4060ti16g,16GB", [16380, 16384]),
        ("4060ti16g,16000MB", [16380, 16000]),
        ("RTX 3060 + 12GB", [12288, 12288]),
        (["RTX 3060", "12GB"], [12288, 12288]),
        ("NVIDIA GeForce RTX 3090, 3060", [24576, 12288]),
        ("3090x2,12GB", [24576, 24576, 12288]),
        ("24GB x 2,8GB", [24576, 24576, 8192]),
        ("3090 x2,600MB", [24576, 24576, 600]),
        ("NVIDIA GeForce RTX 3090 Tesla P40", [24576, 23040]),
        ("RTX 3090 24GB RTX 3060 8GB", [24576, 8192]),
        ("2x EVGA RTX 3090, 24GB GDDR6X, Metal Backplate + 3060", [24576, 24576, 12288]),
        ("3090 and 3060", [24576, 12288]),
        ("RTX 3090 (x2)", [24576, 24576]),
        ("3090 2x", [24576, 24576]),
        ("A100 80GB PCIe x4", [81920] * 4),
        ("24,576MB", [24576]),
        ("24 576 MiB", [24576]),
        ("2x24,576MB,12,288MB", [24576, 24576, 12288]),
        ("RTX 3090, 24,576 MiB", [24576]),
        ("3090,576MB", [24576, 576]),
        ("24,24", [24576, 24576]),
        ([24, 12], [24576, 12288]),
    ],
)
def test_where_one_card_ends(text, totals):
    assert [total for _, total in read(text)] == totals


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RTX 3060, 12GB", "read as the size of the RTX 3060"),
        ("3090,24GB", "read as another card"),
        ("RTX 3060 12GB, 12GB", "read as another card"),
        ("2x4090 48GB", "size of each"),
        ("2x3090, 48GB", "read as another card"),
        ("RTX 4090, 16GB", "read as another card"),
        ("RTX 3090, 22000 MiB", "read as another card"),
        ("NVIDIA GeForce RTX 3060, 24576 MiB", "read as the total of the RTX 3060"),
        ("EVGA RTX 3090, 24GB GDDR6X, Metal Backplate", "title for the RTX 3090 24GB"),
        ("titan", "read as the Titan RTX"),
        (CSV, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        ("NVIDIA GeForce RTX 3090, 24576 MiB, 6000 MiB", "With its header"),
    ],
)
def test_a_choice_between_two_readings_is_stated(text, words):
    (warning,) = find_machine(text).warnings
    assert words in warning


@pytest.mark.parametrize("text", ["3090,12GB", "NVIDIA GeForce RTX 3090, 24576 MiB", "2x3090 24GB", "Titan RTX"])
def test_a_plain_description_has_no_warning(text):
    assert find_machine(text).warnings == ()


@pytest.mark.parametrize(("column", "value", "free"), [("used", 6000, 24576 - 317 - 6000), ("free", 18000, 18000)])
def test_a_header_tells_what_is_in_use(column, value, free):
    text = f"name, memory.{column} [MiB], memory.total [MiB]\nNVIDIA GeForce RTX 3090, {value} MiB, 24576 MiB"
    assert [card.free_bytes // MIB for card in find_machine(text).cards] == [free]


@pytest.mark.parametrize("separator", [",", ";", "\t", '","'])
def test_a_table_that_went_through_a_spreadsheet(separator):
    rows = [["Name", "Memory Used (MiB)", "memory_total", "compute_cap"], ["New", "6000", "24576", "8.9"]]
    (card,) = find_machine("\n".join(separator.join(row) for row in rows)).cards
    assert (card.free_bytes // MIB, card.capability) == (24576 - 317 - 6000, (8, 9))


def test_a_name_stays_on_one_line():
    assert card_of_size("X\nwarning: forged", 8192 * MIB).name == "X\\nwarning: forged"


def test_a_profile_recognises_a_card_under_a_fuller_name():
    assert is_same_model("H100", "H100 PCIe") and is_same_model("A100", "A100-SXM4-80GB")
    assert is_same_model("RTX PRO 6000", "RTX PRO 6000 Blackwell Server Edition")
    assert not is_same_model("RTX 4070", "RTX 4070 Ti") and not is_same_model("Quadro RTX 6000", "RTX 6000 Ada")
    assert is_same_model("Mystery", "Mystery") and not is_same_model("Mystery", "Other")


@pytest.mark.parametrize(
    ("text", "capability", "context_mib"),
    [
        ("3GB", None, 512),
        ("24GB", None, 512 + 113 + 64),  # it may be a laptop's 5090, which has 24,463 MiB and Blackwell's kernels
        ("24564MB Ada", (8, 9), 650),
        ("32GB", None, 776 + 161 + 64),
        ("24GB Turing", (7, 5), 512),
        ("24GB (Ampere)", (8, 6), 518 + 12),
        ("ada 24GB", (8, 9), 650 + 12),
        ("80GB Ampere", (8, 0), 698),
        ("40GB sm_80", (8, 0), 698),
    ],
)
def test_a_card_given_by_size_has_room_for_the_largest_chip(text, capability, context_mib):
    (card,) = find_machine(text).cards
    assert (card.capability, card.context_bytes // MIB) == (capability, context_mib)
    assert card_of_size(card.name, card.total_bytes) == card  # as a profile restores it


def usable_mib(text):
    machine = find_machine(text, "linux")
    (card,) = machine.cards
    return (card.free_bytes - machine.default_overhead(card)) / MIB


@pytest.mark.parametrize("name", ["5060", "5070", "5080", "4090", "5090", "RTX PRO 5000", "H100", "RTX PRO 6000"])
def test_the_size_on_the_box_promises_no_more_than_the_name(name):
    gigabytes = round(find_machine(name).cards[0].total_bytes / MIB / 1024)
    assert usable_mib(f"{gigabytes}GB") <= usable_mib(name)


@pytest.mark.parametrize("name", ["3060", "4070", "5070"])
def test_a_plan_by_size_is_no_longer_than_on_a_recent_card_of_that_size(snapshot, name):
    model = snapshot("llama-3.1-8b exl3")
    assert 0 < autosplit.plan(model, gpus="12GB").context <= autosplit.plan(model, gpus=name).context


def test_a_size_that_ecc_may_lower_is_pointed_out():
    assert "the L40S has 45.0 GiB" in " ".join(about_unknown_cards(find_machine("48GB Ada")))
    assert not list(about_unknown_cards(find_machine("10GB Ampere,L40S,46068MB Ada")))


def test_the_plan_says_which_generation_it_assumed(cli, snapshot):
    model = snapshot("llama-33b gptq")
    said = "The generation of GPU 1 is unknown, so the kernels of an RTX 30 (Ampere) are assumed."
    assert any(
        said in each and "'24GB Turing'" in each for each in autosplit.plan(model, gpus="3090 + 24GB").assumptions
    )
    assert said in " ".join(cli("plan", model, "--gpus", "3090,12GB", "--verbose").err.split())
    assert not any("generation" in each for each in autosplit.plan(model, gpus="2x24GB Ampere").assumptions)


@pytest.mark.parametrize(
    ("text", "shown_mib"), [("A100 40GB", 40326), ("L40S", 45404), ("L4", 22487), ("B200", 182624)]
)
def test_no_more_is_counted_on_than_cuda_shows_in_public_logs(text, shown_mib):
    machine = find_machine(text, "linux")
    (card,) = machine.cards
    assert card.free_bytes - (machine.default_overhead(card) - card.context_bytes) <= shown_mib * MIB
