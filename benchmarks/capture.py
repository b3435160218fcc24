"""Host time and memory to capture a 7-billion-parameter Llama: python -m benchmarks.capture"""

import resource
import time

import torch
import transformers

import npusim


def main() -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
        words = torch.zeros(1, 2048, dtype=torch.long)
    start = time.perf_counter()
    inputs = {"input_ids": words, "labels": words}
    network = npusim.pytorch.capture(model, inputs, optimizer="adamw", autocast="bfloat16")
    seconds = time.perf_counter() - start
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{model.num_parameters():,} parameters, {len(network.nodes):,} ops")
    print(f"captured in {seconds:.1f} s; the process's peak memory is {mebibytes:,.0f} MiB")


if __name__ == "__main__":
    main()
