"""Installs the nvcc of the wheels as FOLDER/bin/nvcc: python .ci/nvcc12.py FOLDER

A CUDA 12 build runs on drivers from 525 on, where CUDA 13 needs 580. NVIDIA's packages on PyPI have
no nvcc before 13, so it comes from conda-forge, through `pip install py-rattler`.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(folder: str) -> None:
    host = VirtualPackage.detect()
    records = await solve(["conda-forge"], ["cuda-nvcc-impl 12.9.*"], virtual_packages=host)
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
