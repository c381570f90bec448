import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--model-dir", type=Path)
parser.add_argument("--model-name")
parser.add_argument("--gpu-split", type=float, nargs="+")
parser.add_argument("--max-seq-len", type=int)
parser.add_argument("--cuda-malloc-async", default="true")
args = parser.parse_args()
assert "torch" not in sys.modules, "CUDA would fail to start once the allocator has been chosen"
if args.cuda_malloc_async == "true":
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"


async def serve():
    from common import model

    async def api(name, settings=None):
        try:
            await model.load_model(args.model_dir / name, **{"gpu_split": []} | (settings or {}))
        except Exception as error:
            return str(error)
        return "finished"

    async def prompt():
        return model.container.prompt()

    if args.model_name:
        settings = {name: value for name in ("gpu_split", "max_seq_len") if (value := getattr(args, name))}
        await model.load_model(args.model_dir / args.model_name, **settings)
    for step, *arguments in json.loads(os.environ["STEPS"]):
        result = await {"api": api, "prompt": prompt}[step](*arguments)
        model.report(step=step, result=result, loaded=model.container and model.container.model_dir.name)


asyncio.run(serve())
