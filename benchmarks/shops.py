"""Generated shops of the published benchmarks' sizes, on which speed is measured."""

from bundlerec.data.dataset import write_dataset
from bundlerec.data.generated import ShopShape, generate_shop

SHAPES = {
    "small": ShopShape(),
    "netease": ShopShape(18_528, 22_864, 123_628, 302_303, 1_128_065, 77.8, tastes=40),
    # Only the counts of ids are iFashion's own. Its outfits are small and its users have many.
    "ifashion": ShopShape(53_897, 27_694, 42_563, 1_680_000, 2_290_000, 3.9, tastes=40),
}


def data_of(name, folder):
    """A value for `data=`."""
    if name not in SHAPES:
        return name
    if not (folder / name).exists():
        write_dataset(generate_shop(SHAPES[name]), folder / name)
    return str(folder / name)
