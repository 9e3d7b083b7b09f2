"""Serve requests that share a prefix from a pool of rows, with speculative decoding.

    python examples/serving.py

The model has random weights, and the draft is the same model without its last block. The program checks that
every answer is that of plain greedy decoding.
"""

import copy

import torch
from torch import Tensor

from chunked_attn.nn import Cache, CausalLM, CausalLMConfig

ROWS, MAX_LENGTH, DRAFTED, NEW_TOKENS = 2, 64, 3, 12


@torch.no_grad()
def serve(model: CausalLM, draft: CausalLM, prefix: Tensor, prompts: list[Tensor]) -> list[list[int]]:
    """The answers to `prompts`, each of which follows `prefix`. All are token ids [1,T]."""
    pools = {each: Cache.allocate(each, ROWS, MAX_LENGTH, max_rewind=DRAFTED) for each in (model, draft)}
    prefixes = {each: Cache() for each in pools}
    for each, cache in prefixes.items():
        each(prefix, cache=cache)

    texts = [prompt[0].tolist() for prompt in prompts]  # a row holds its text but for the last token
    waiting, running = list(range(len(prompts))), dict[int, int]()  # row -> request
    while waiting or running:
        for row in range(ROWS):
            if waiting and row not in running:
                running[row] = request = waiting.pop(0)
                for each, pool in pools.items():
                    pool[row] = prefixes[each]
                    each(prompts[request][:, :-1], cache=pool, slots=[row])

        slots = list(running)
        last = torch.tensor([texts[running[row]][-1:] for row in slots], device=prefix.device)
        # generate feeds all of its tokens but the last, so both models see `guess`.
        guess = draft.generate(last, DRAFTED + 1, cache=pools[draft], slots=slots)[:, :-1]
        best = model(guess, cache=pools[model], slots=slots).argmax(2)
        accepted = (guess[:, 1:] == best[:, :-1]).cumprod(1).sum(1)
        for pool in pools.values():
            pool.rewind(DRAFTED - accepted, slots)

        print(f"requests {list(running.values())}: accepted {accepted.tolist()} of {DRAFTED}")
        for row, tokens, count in zip(slots, best.tolist(), accepted.tolist(), strict=True):
            request = running[row]
            texts[request] += tokens[: count + 1]
            if len(texts[request]) >= prompts[request].shape[1] + NEW_TOKENS:
                del running[row]
    return [text[prompt.shape[1] :][:NEW_TOKENS] for text, prompt in zip(texts, prompts, strict=True)]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kinds = ["LogLinearGatedDeltaNet", "SoftmaxAttention", "GatedLinearAttention"]
    model = CausalLM(CausalLMConfig(32, 32, num_layers=3, num_heads=2, layer_types=kinds)).to(device)
    draft = copy.deepcopy(model)
    del draft.blocks[-1]

    prefix, *prompts = (torch.randint(32, (1, length), device=device) for length in (25, 5, 1, 8))
    for prompt, answer in zip(prompts, serve(model, draft, prefix, prompts), strict=True):
        plain = model.generate(torch.cat([prefix, prompt], 1), NEW_TOKENS)[0, -NEW_TOKENS:].tolist()
        if answer != plain:
            raise SystemExit(f"served {answer}, and plain decoding gives {plain}")
        print(f"as in plain decoding: {answer}")


if __name__ == "__main__":
    main()
