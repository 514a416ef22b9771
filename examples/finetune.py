"""Fine-tunes a Hugging Face language model on a text file with DiLoCo, on any number of machines.

It needs `pip install torch transformers`. The first worker prints its addresses, and the others join through one:

python finetune.py --model distilbert/distilgpt2 --text book.txt
python finetune.py --model distilbert/distilgpt2 --text book.txt --initial_peers ADDRESS

It listens on all interfaces, and whoever can connect may take part; see --allow_peers.
"""

import argparse
import json
import os
import pathlib
import sys

import apiary
import torch
import transformers

HELD_OUT_SHARE = 0.05
HELD_OUT_BATCHES = 4


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="its name on the hub, or a folder")
    parser.add_argument("--text", type=pathlib.Path, required=True, help="UTF-8; each worker may have its own")
    parser.add_argument("--out", help="a folder to save the model in")
    parser.add_argument("--checkpoint", type=pathlib.Path, help="a file to write after each round, and to resume from")
    parser.add_argument("--run_id", default="finetune")
    parser.add_argument("--initial_peers", nargs="*")
    parser.add_argument("--host_maddrs", nargs="*", default=["/ip4/0.0.0.0/tcp/0"], help="where to listen")
    parser.add_argument("--announce_maddrs", nargs="*", help="this machine's public addresses, if they differ")
    parser.add_argument("--client_mode", action="store_true", help="for a machine that nobody can connect to")
    parser.add_argument("--identity_path", help="a key file, which keeps this worker's id across restarts")
    parser.add_argument("--allow_peers", help="a file with the ids of the only peers to talk to")
    parser.add_argument("--min_workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--sync_every", type=int, default=100)
    parser.add_argument("--fragments", type=int, default=1)
    parser.add_argument("--delay_steps", type=int, default=0)
    parser.add_argument("--compression", default="float16", help="a codec, or sparse")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="tokens in an example")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def read_tokens(options: argparse.Namespace, tokenizer: transformers.PreTrainedTokenizerBase) -> list[torch.Tensor]:
    """Returns the tokens to train on, and those that are held out."""
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {options.text} as UTF-8 text: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    held_out = max(int(HELD_OUT_SHARE * len(tokens)), options.length)
    if len(tokens) < held_out + options.length:
        sys.exit(f"{options.text} has {len(tokens)} tokens, and --length {options.length} needs twice that length")
    return [tokens[:-held_out], tokens[-held_out:]]


def main() -> None:
    options = parse_options()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens, held_out_tokens = read_tokens(options, tokenizer)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model.to(options.device, getattr(torch, options.dtype))

    def batch_loss(source: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        starts = torch.randint(len(source) - options.length + 1, (options.batch_size,), generator=generator)
        batch = torch.stack([source[start : start + options.length] for start in starts]).to(options.device)
        return model(batch, labels=batch).loss

    def report() -> None:
        model.eval()
        with torch.no_grad():
            generator = torch.Generator().manual_seed(0)
            loss = sum(float(batch_loss(held_out_tokens, generator)) for _ in range(HELD_OUT_BATCHES))
        model.train()
        print(json.dumps({"round": optimizer.round, "held_out_loss": loss / HELD_OUT_BATCHES}), flush=True)

    dht = apiary.DHT(
        options.initial_peers,
        host_maddrs=options.host_maddrs,
        announce_maddrs=options.announce_maddrs,
        client_mode=options.client_mode,
        identity_path=options.identity_path,
        allow_peers=options.allow_peers,
    )
    print(*dht.get_visible_maddrs(), flush=True)
    optimizer = apiary.DiLoCo(
        torch.optim.AdamW(model.parameters(), lr=options.lr),
        dht,
        run_id=options.run_id,
        sync_every=options.sync_every,
        min_group_size=options.min_workers,
        fragments=options.fragments,
        delay_steps=options.delay_steps,
        compression=options.compression,
    )
    if options.checkpoint and options.checkpoint.exists() and optimizer.round == 0:
        saved = torch.load(options.checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    own_batches = torch.Generator()
    own_batches.seed()
    report()
    while (last_round := optimizer.round) < options.rounds:
        batch_loss(tokens, own_batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        if optimizer.round != last_round:
            report()
        if optimizer.round != last_round and options.checkpoint:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{options.checkpoint}.new")
            os.replace(f"{options.checkpoint}.new", options.checkpoint)
    optimizer.finish_sync()
    optimizer.shutdown()
    if options.out:
        model.save_pretrained(options.out)
        tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    try:
        main()
    except (apiary.ApiaryError, ValueError) as error:
        sys.exit(str(error))
