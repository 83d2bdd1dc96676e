"""vLLM's CPU worker, with torch versions of the C++ ops that its CUDA wheel lacks.

The scheduler, the model runner and the sampler's hooks stay vLLM's own, and are the ones that it uses on a GPU.
"""

import torch
from torch.nn.functional import gelu, scaled_dot_product_attention
from triton.runtime.interpreter import InterpreterBuilder
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
from vllm.v1.attention.backends import cpu_attn


def write_cache(key, value, key_cache, value_cache, slots, *args, **kwargs):
    used = slots >= 0
    blocks, places = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[blocks, :, places] = key[: len(slots)][used]
    value_cache[blocks, :, places] = value[: len(slots)][used]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **kwargs):
    starts = query_start_loc.tolist()
    for start, stop, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        heads = scaled_dot_product_attention(query[start:stop].transpose(0, 1), keys, values, visible, scale=scale)
        output[start:stop] = heads.transpose(0, 1)


def with_bool_mask(access, position):
    """Triton's interpreter gives some masks of the n-gram kernels an integer type, and then rejects them."""

    def cast(builder, *args, **kwargs):
        args[position].data = args[position].data.astype(bool)
        return access(builder, *args, **kwargs)

    return cast


InterpreterBuilder.create_masked_load = with_bool_mask(InterpreterBuilder.create_masked_load, 1)
InterpreterBuilder.create_masked_store = with_bool_mask(InterpreterBuilder.create_masked_store, 2)


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.gelu_new = lambda out, x: out.copy_(gelu(x, approximate="tanh"))
        cpu_attn._get_attn_isa = lambda *args: "vec"
        cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
        cpu_attn.ops.cpu_attn_reshape_and_cache = write_cache
        cpu_attn.ops.cpu_attention_with_kv_cache = attend
        self.suit_the_release()
        super().__init__(*args, **kwargs)

    def suit_the_release(self):
        from vllm.triton_utils.dispatcher import override_kernel_heuristics

        # The interpreter pays by the block.
        kernel = "vllm.v1.worker.gpu.structured_outputs._apply_grammar_bitmask_kernel"
        override_kernel_heuristics({kernel: {"BLOCK_SIZE": 65536}})
