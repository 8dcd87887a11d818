"""What to write in place of vLLM's flags. A guess from the spelling would lead to flags that mean something else."""

_ALWAYS = "Leave it out: ropeway always does this."
_ADVICE = {
    "--model": "Give the model as the first argument.",
    "--max-model-len": "Use --max-context-tokens.",
    "--kv-cache-memory-bytes --num-gpu-blocks-override": "Use --kv-cache-tokens.",
    "--kv-cache-dtype": "Use --kv-dtype.",
    "--quantization -q": "Use --quantize for a checkpoint of floats. A quantised one needs no flag.",
    "--no-enable-prefix-caching": "Use --no-prefix-cache.",
    "--speculative-config": "Use --speculation lookup for ngram, --speculation mtp, or --draft-model.",
    "--mm-processor-cache-gb": "Use --image-cache-tokens, for the cache of images' embeddings.",
    "--enforce-eager": "Use --no-cuda-graphs.",
    "--disable-custom-all-reduce": "Use --no-symmetric-memory.",
    "--load-format": "Leave it out, or use --random-weights for dummy.",
    "--enable-lora --lora-modules": "Use --lora NAME=SOURCE, once for each adapter.",
    "--max-lora-rank --max-cpu-loras": "Leave it out: --max-loras is the only limit to set.",
    "-tp": "Use --tensor-parallel-size.",
    "--data-parallel-size -dp": "Use --workers.",
    "--api-key": "Use --api-keys, a file of hashes that `ropeway api-key` writes.",
    "--ssl-certfile": "Use --tls-cert.",
    "--ssl-keyfile": "Use --tls-key.",
    "--ssl-ca-certs": "Use --tls-client-ca.",
    "--otlp-traces-endpoint": "Use --otlp-endpoint.",
    "--enable-auto-tool-choice --tool-call-parser": "Leave it out: the chat template shows the format of calls.",
    "--reasoning-parser": "Leave it out: a chat's reasoning is already separate.",
    "--structured-outputs-config": "Leave it out: grammars always run on llguidance.",
    "--allowed-origins": "Use --allow-origin, once for each.",
    "--allowed-media-domains": "Use --allow-image-host, once for each.",
    "--allowed-local-media-path": "Leave it out: callers send the images themselves.",
    "--mm-processor-kwargs": "Use --max-image-tokens to scale images down.",
    "--api-server-count": "Use --router-processes.",
    "--enable-request-id-headers --enable-prefix-caching --enable-chunked-prefill": _ALWAYS,
    "--trust-remote-code": "Leave it out: ropeway runs no code from a model's folder.",
    "--dtype": "Leave it out: the device decides the type.",
    "--tokenizer --tokenizer-revision": "Serve a folder that has the tokenizer's files.",
    "--chat-template-content-format": "Leave it out: the chat template shows the format of content.",
    "--seed": "Leave it out: each request has its own seed.",
    "--swap-space": "Use --preemption swap, and --swap-tokens for the size.",
    "--kv-offloading-size --kv-offloading-backend": "Use --kv-host-gib, or --kv-disk for a folder.",
    "--kv-transfer-config": "Use --kv-host-gib to offload blocks, or --kv-disk to share them through a folder.",
    "--pipeline-parallel-size -pp": "Leave it out: only --tensor-parallel-size splits a model.",
    "--enable-log-requests --disable-log-requests": "Leave it out: prompts are never logged.",
}
_BY_FLAG = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def advice_for(flag: str) -> str | None:
    """Like vLLM, this takes underscores for hyphens."""
    advice = _BY_FLAG.get(flag.replace("_", "-"))
    return advice and f"{flag} is a flag of vLLM's. {advice}"
