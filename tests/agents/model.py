"""A tiny `qwen35` model whose weights are set so that it follows a script.

A script maps cues to replies. The model gives the reply of the last cue, in the script's order, that is anywhere in its
prompt, and an empty reply if none is. So a reply proves that its cue came through the protocol and the template, and
no request has to be altered.

Each cue is one token. The attention head finds the cue of the highest rank, which selects the first token of a reply.
Each token of a reply selects the next. The DeltaNet block adds nothing, but makes the prefix cache need checkpoints, as
it does for the published models.
"""

import functools
import itertools
import json
from pydoc_data.topics import topics as english

import gguf
import numpy as np
import tokenizers
from gguf import TokenType

# A cue that is in the prompt only if an image is.
IMAGE = "<|vision_end|>"
THOUGHT = "Let me see."

_END, _THINK = "<|im_end|>", "<think>\n"
_CONTROLS = ["<|im_start|>", _END, "<|vision_start|>", "<|image_pad|>", IMAGE]
_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}\
{% for call in message.tool_calls or [] %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is not false %}<think>
{% endif %}{% endif %}"""

_WIDTH, _HEAD, _DELTA_HEAD, _CUES, _PIECE_LENGTH = 256, 64, 128, 16, 8
# The places in the residual stream. No token of text uses `_UNUSED`, but the rows of an image do.
_ANY, _LAST = 0, 1
_IS_CUE, _HEARD, _UNUSED = (range(start, start + _CUES) for start in (2, 18, 34))
_LINKS = range(50, _WIDTH)


def call(name, **arguments):
    """The text of a tool call."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@functools.cache
def _bpe():
    """Tokens and merges for English, since an agent's prompt would be slow to read a byte at a time."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(english.values(), vocab_size=4096, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


class _Vocabulary:
    def __init__(self, cues):
        words, self.merges = _bpe()
        added = [_THINK, *(cue for cue in cues if cue not in _CONTROLS)]
        self.tokens = words + _CONTROLS + added
        self.types = [TokenType.NORMAL] * len(words) + [TokenType.CONTROL] * len(_CONTROLS)
        self.types += [TokenType.USER_DEFINED] * len(added)
        self.ids = {token: number for number, token in enumerate(self.tokens)}

    def recite(self, text):
        """Tokens for `text`. One word is its usual token, so that it can be scored; longer texts get their own."""
        bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        ((spelling, _),) = bytewise.pre_tokenize_str(text)
        if spelling in self.ids:
            return [self.ids[spelling]]
        pieces = [spelling[at : at + _PIECE_LENGTH] for at in range(0, len(spelling), _PIECE_LENGTH)]
        self.tokens += pieces
        self.types += [TokenType.NORMAL] * len(pieces)
        return list(range(len(self.tokens) - len(pieces), len(self.tokens)))


def _embedding_and_head(vocabulary, script):
    replies = [vocabulary.recite(reply) for reply in script.values()]
    thought = [vocabulary.ids[_THINK], *vocabulary.recite(f"{THOUGHT}\n</think>\n\n")]
    embedding, head = np.zeros((2, len(vocabulary.tokens), _WIDTH))
    # The next token of a text outbids the start of a reply, which outbids an empty one.
    embedding[:, _ANY] = 1
    head[vocabulary.ids[_END], [_ANY, _LAST]] = 10, 40
    for rank, (cue, reply) in enumerate(zip(script, replies, strict=True)):
        embedding[vocabulary.ids[cue], _IS_CUE[rank]] = embedding[reply[-1], _LAST] = 1
        head[reply[0], _HEARD[rank]] = 20
    links = iter(_LINKS)
    for text in [thought, *replies]:
        for token, following in itertools.pairwise(text):
            link = next(links)
            embedding[token, link], head[following, link] = 1, 40
    return {"token_embd.weight": embedding, "output.weight": head, "output_norm.weight": np.ones(_WIDTH)}


def _attention():
    """Every query is the same, and a cue's key turns further towards it with each rank. RoPE reaches neither."""
    query, (key, value, output) = np.zeros((2 * _HEAD, _WIDTH)), np.zeros((3, _HEAD, _WIDTH))
    query[_HEAD - 1, _ANY] = 1
    for rank in range(_CUES):
        angle = np.arcsin((rank + 1) / _CUES)
        key[-2:, _IS_CUE[rank]] = np.cos(angle), np.sin(angle)
        # Turns the keys of an image away.
        key[_HEAD // 2 + rank, _UNUSED[rank]] = 1e4
        # Undoes the norm of a cue's embedding, and the gate's half.
        value[rank, _IS_CUE[rank]], output[rank, _HEARD[rank]] = (2 / _WIDTH) ** 0.5, 2
    weights = {"q": query, "k": key, "v": value, "output": output.T}
    weights |= {"q_norm": np.full(_HEAD, 60), "k_norm": np.ones(_HEAD)}
    return {f"attn_{name}.weight": weight for name, weight in weights.items()}


def _idle(**shapes):
    return {f"{name}.weight": np.zeros(shape) for name, shape in shapes.items()}


def _blocks():
    shared = _idle(ffn_gate=(64, _WIDTH), ffn_up=(64, _WIDTH), ffn_down=(_WIDTH, 64), post_attention_norm=_WIDTH)
    shared["attn_norm.weight"] = np.ones(_WIDTH)
    delta_net = _idle(
        attn_qkv=(3 * _DELTA_HEAD, _WIDTH),
        attn_gate=(_DELTA_HEAD, _WIDTH),
        ssm_conv1d=(3 * _DELTA_HEAD, 4),
        ssm_alpha=(1, _WIDTH),
        ssm_beta=(1, _WIDTH),
        ssm_norm=_DELTA_HEAD,
        ssm_out=(_WIDTH, _DELTA_HEAD),
    ) | {"ssm_a": -np.ones(1), "ssm_dt.bias": np.zeros(1)}
    blocks = enumerate([shared | delta_net, shared | _attention()])
    return {f"blk.{number}.{name}": weight for number, block in blocks for name, weight in block.items()}


def write(path, script):
    vocabulary = _Vocabulary(script)
    tensors = _embedding_and_head(vocabulary, script) | _blocks()
    file = gguf.GGUFWriter(path, "qwen35")
    sizes = {
        "block_count": 2,
        "full_attention_interval": 2,
        "context_length": 262_144,
        "embedding_length": _WIDTH,
        "feed_forward_length": 64,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": _HEAD,
        "attention.value_length": _HEAD,
        "rope.dimension_count": _HEAD // 2,
        "ssm.conv_kernel": 4,
        "ssm.state_size": _DELTA_HEAD,
        "ssm.inner_size": _DELTA_HEAD,
        "ssm.group_count": 1,
        "ssm.time_step_rank": 1,
    }
    for key, size in sizes.items():
        file.add_uint32(f"qwen35.{key}", size)
    file.add_rope_dimension_sections([6, 5, 5, 0])
    file.add_rope_freq_base(1e6)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(vocabulary.tokens)
    file.add_token_types(vocabulary.types)
    file.add_token_merges(vocabulary.merges)
    file.add_eos_token_id(vocabulary.ids[_END])
    file.add_add_bos_token(False)
    file.add_chat_template(_TEMPLATE)
    for name, tensor in tensors.items():
        file.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
