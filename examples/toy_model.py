"""A small transformer with random weights, and a decode loop over paged KV. The engines here use it."""

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from hicache import FullAttention, ModelSpec

LAYERS, HEADS, HEAD_DIM, VOCABULARY, PAGE_SIZE = 2, 4, 8, 100, 16
WIDTH = HEADS * HEAD_DIM

SPEC = ModelSpec(
    identity="toy-seed-0",  # For a real model, a digest of its weights and config.
    components={"kv": FullAttention(layers=LAYERS, kv_heads=HEADS, head_dim=HEAD_DIM, dtype=torch.float32)},
)
seed = torch.Generator().manual_seed(0)
EMBEDDING, HEAD = torch.randn(2, VOCABULARY, WIDTH, generator=seed)
PLACES = torch.randn(512, WIDTH, generator=seed)
QKV = torch.randn(LAYERS, WIDTH, 3 * WIDTH, generator=seed) / 2
PROMPT = torch.randint(VOCABULARY, (200,), generator=seed).tolist()


def forward(tokens, step, buffers, heads=range(HEADS), join=lambda x: None):
    """The logits after the last token, for a step of one lease.

    A rank computes only its `heads`, and `join` sums a tensor over all ranks, in place.
    """
    own = slice(heads.start, heads.stop)
    x = EMBEDDING[tokens] + PLACES[step.positions]
    length = int(step.lengths[0])
    visible = torch.arange(length) <= step.positions[:, None]
    for layer, table in step.tables("kv").items():
        weights = QKV[layer].view(WIDTH, 3, HEADS, HEAD_DIM)[:, :, own]
        q, *new = torch.einsum("tw,wkhd->kthd", rms_norm(x, [WIDTH]), weights)
        pages = table.pages[0, : -(-length // PAGE_SIZE)]
        history = []
        for pool, values in zip((buffers[layer]["k"], buffers[layer]["v"]), new, strict=True):
            pool[table.slots // PAGE_SIZE, table.slots % PAGE_SIZE] = values
            history.append(pool[pages].flatten(0, 1)[:length].transpose(0, 1))
        attended = torch.zeros(len(tokens), HEADS, HEAD_DIM)
        attended[:, own] = scaled_dot_product_attention(q.transpose(0, 1), *history, visible).transpose(0, 1)
        join(attended)
        x = x + attended.flatten(1)
    return HEAD @ x[-1]


def generate(cache, buffers, prompt, count=8, **shard):
    """Decode greedily. Prints where the prefix came from and the reply, and returns the last logits."""
    with cache.lease(prompt) as lease:
        lease.wait()
        tokens = list(prompt)
        for _ in range(count):
            new = tokens[lease.length :]
            step = cache.prepare([lease], [len(new)])
            logits = forward(new, step, buffers, **shard)
            step.commit([new])
            tokens.append(int(logits.argmax()))
        sources = [f"{n} from {tier}" for tier, n in lease.hit.by_tier.items() if n]
        print(f"{', '.join(sources) or 'no hit'}: {tokens[len(prompt) :]}")
        return logits
