"""Cards by name or size, for planning a machine that is not at hand."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from autosplit.common.errors import AutosplitError
from autosplit.common.text import listed
from autosplit.common.units import GIB, MIB, parse_size
from autosplit.hardware.machine import MOST_CARDS, Capability, Card


class Product(NamedTuple):
    name: str
    total_mib: int  # as nvidia-smi shows it
    capability: Capability
    bandwidth: int  # GB/s
    gigabytes: int = 0  # only where a name is sold in several sizes
    usual: bool = False  # the size that people mean when they give none
    cores: int | None = None  # only for chips much larger than an RTX 3090's, whose CUDA context is larger too


PRODUCTS = (
    Product("GTX 1080 Ti", 11264, (6, 1), 484),
    Product("RTX 2080 Ti", 11264, (7, 5), 616),
    Product("Titan RTX", 24576, (7, 5), 672),
    Product("RTX 3060", 12288, (8, 6), 360, 12, usual=True),
    Product("RTX 3060", 8192, (8, 6), 240, 8),
    Product("RTX 3060 Ti", 8192, (8, 6), 448),
    Product("RTX 3070", 8192, (8, 6), 448),
    Product("RTX 3070 Ti", 8192, (8, 6), 608),
    Product("RTX 3080", 10240, (8, 6), 760, 10, usual=True),
    Product("RTX 3080", 12288, (8, 6), 912, 12),
    Product("RTX 3080 Ti", 12288, (8, 6), 912),
    Product("RTX 3090", 24576, (8, 6), 936),
    Product("RTX 3090 Ti", 24564, (8, 6), 1008),
    Product("RTX 4060", 8188, (8, 9), 272),
    Product("RTX 4060 Ti", 16380, (8, 9), 288, 16),
    Product("RTX 4060 Ti", 8188, (8, 9), 288, 8),
    Product("RTX 4070", 12282, (8, 9), 504),
    Product("RTX 4070 Super", 12282, (8, 9), 504),
    Product("RTX 4070 Ti", 12282, (8, 9), 504),
    Product("RTX 4070 Ti Super", 16376, (8, 9), 672),
    Product("RTX 4080", 16376, (8, 9), 717),
    Product("RTX 4080 Super", 16376, (8, 9), 736),
    Product("RTX 4090", 24564, (8, 9), 1008, cores=16384),
    Product("RTX 5060 Ti", 16311, (12, 0), 448, 16),
    Product("RTX 5060 Ti", 8151, (12, 0), 448, 8),
    Product("RTX 5070", 12227, (12, 0), 672),
    Product("RTX 5070 Ti", 16303, (12, 0), 896),
    Product("RTX 5080", 16303, (12, 0), 960),
    Product("RTX 5090", 32607, (12, 0), 1792, cores=21760),
    Product("RTX A4000", 16376, (8, 6), 448),
    Product("RTX A5000", 24564, (8, 6), 768),
    Product("RTX A6000", 49140, (8, 6), 768),
    Product("RTX 4000 Ada", 20475, (8, 9), 360),
    Product("RTX 5000 Ada", 32760, (8, 9), 576, cores=12800),
    Product("RTX 6000 Ada", 49140, (8, 9), 960, cores=18176),
    Product("RTX PRO 6000", 97887, (12, 0), 1792, cores=24064),
    Product("Tesla P40", 23040, (6, 1), 347),  # with ECC on, as it is shipped
    Product("Tesla P100", 16384, (6, 0), 732),
    Product("Tesla T4", 15360, (7, 5), 320),
    Product("Tesla V100", 16384, (7, 0), 900, 16, cores=5120),
    Product("Tesla V100", 32768, (7, 0), 900, 32, cores=5120),
    Product("A10", 23028, (8, 6), 600),
    Product("A40", 46068, (8, 6), 696),
    Product("A100", 40960, (8, 0), 1555, 40, cores=6912),
    Product("A100", 81920, (8, 0), 1935, 80, cores=6912),
    Product("L4", 23034, (8, 9), 300),
    Product("L40S", 46068, (8, 9), 864, cores=18176),
    Product("H100", 81559, (9, 0), 2000, cores=16896),
    Product("H200", 143771, (9, 0), 4800, cores=16896),
)

_FILLER = re.compile(r"nvidia|geforce|tesla|[rg]tx|generation|pcie|sxm\d?|[\s_-]")
_COUNT_FIRST = re.compile(r"(\d{1,3})\s*[x\u00d7*]\s*(.+)")
_COUNT_LAST = re.compile(r"(.+?)\s*[x\u00d7*]\s*(\d{1,2})")
_SIZE = re.compile(r"[\d.]+\s*[gm](i?b)?")
_HOW = "Write cards like 2x3090 or 4090,3060, or by size like 24GB,12GB."


def hidden_bytes(total_bytes: int) -> int:
    """What the driver keeps from CUDA: 317 MiB of an RTX 3090, and 459 MiB of an RTX A6000's 49,140."""
    return max(317, total_bytes // MIB * 459 // 49140) * MIB


def short_name(name: str) -> str:
    return re.sub(r"^(NVIDIA )?(GeForce )?| Generation$", "", name)


def card_of_size(name: str, total_bytes: int) -> Card:
    """Return an empty card of this size, with the catalogue's other figures if the name is known."""
    product = min(_named(name), key=lambda each: abs(each.total_mib * MIB - total_bytes), default=None)
    card = Card(name, total_bytes, max(0, total_bytes - hidden_bytes(total_bytes)))
    if product is None:
        return card
    return replace(card, capability=product.capability, bandwidth=product.bandwidth, cores=product.cores)


def describe_cards(text: str) -> tuple[Card, ...]:
    items = [item.strip() for item in re.split(r"[,;+]", text.lower().strip("[]() ")) if item.strip()]
    if len(items) == 1 and not _is_card(items[0]):
        # Spaces may separate cards, but "4090 48GB" is one card of a size that we don't know, not two.
        words = items[0].split()
        all_sizes_or_all_names = len({bool(_SIZE.fullmatch(_counted(word)[1])) for word in words}) == 1
        if all_sizes_or_all_names and all(_is_card(word) or word.isdecimal() for word in words):
            items = words
    if not items:
        raise AutosplitError(f"--gpus is empty. {_HOW}")
    if all(item.isdecimal() and len(item) <= 2 for item in items):
        numbers = ",".join(items)
        # Device numbers are distinct and rarely above 7, and no card has less than 4 GB.
        has_repeats = len(set(items)) < len(items)
        if min(map(int, items)) >= 4 and (has_repeats or max(map(int, items)) > 7):
            raise AutosplitError(f"--gpus: sizes need a unit. Write {','.join(f'{item}GB' for item in items)}.")
        raise AutosplitError(
            f"--gpus describes cards, and {numbers} looks like device numbers. To choose among this machine's "
            f"cards, set CUDA_VISIBLE_DEVICES={numbers} and leave --gpus out. Sizes need a unit, as in 24GB,12GB."
        )
    cards: list[Card] = []
    for item in items:
        count, kind = _counted(item)
        cards += [describe_card(kind)] * count
    if not 1 <= len(cards) <= MOST_CARDS:
        raise AutosplitError(f"--gpus describes {len(cards)} cards. Give from 1 to {MOST_CARDS}.")
    return tuple(cards)


def describe_card(text: str) -> Card:
    text = text.strip().lower()
    if _SIZE.fullmatch(text):
        total = parse_size(text, "--gpus")
        if not GIB // 2 <= total <= 1024 * GIB:
            raise AutosplitError(f"No card has {text.upper()} of memory. Give its total as nvidia-smi shows it.")
        return card_of_size(f"{total / GIB:.4g} GB card", total)
    products = _named(text)
    if len(products) > 1:
        products = [product for product in products if product.usual] or products
    if len(products) > 1:
        sizes = listed((f"'{p.name} {p.gigabytes}GB'" for p in products), last="or")
        raise AutosplitError(f"The {products[0].name} comes in several sizes. Write {sizes}.")
    if not products:
        raise AutosplitError(
            f"{text!r} is not a card that autosplit knows. Give a name like 3090 or '4060 Ti 16GB', or only its "
            "memory, like 24GB or 24576MB. Separate cards with commas."
        )
    (product,) = products
    return card_of_size(product.name, product.total_mib * MIB)


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())


def _named(text: str) -> list[Product]:
    key = _key(text)

    def spellings(product: Product) -> list[str]:
        size = product.gigabytes or round(product.total_mib / 1024)
        return [_key(product.name) + suffix for suffix in ("", f"{size}g", f"{size}gb", f"{size}gib")]

    return [product for product in PRODUCTS if key in spellings(product)]


def _counted(item: str) -> tuple[int, str]:
    """Split '2x3090' or '3090x2' into the count and the card. The x of RTX or GTX is not a multiplication sign."""
    if match := _COUNT_FIRST.fullmatch(item):
        return int(match[1]), match[2]
    if (match := _COUNT_LAST.fullmatch(item)) and not match[1].endswith(("rt", "gt")):
        return int(match[2]), match[1]
    return 1, item


def _is_card(item: str) -> bool:
    kind = _counted(item)[1]
    return bool(_SIZE.fullmatch(kind) or _named(kind))
