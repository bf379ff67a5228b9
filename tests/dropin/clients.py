"""Programs on unmodified libraries. `python -m tests.dropin.clients NAME FOLDER` runs one on
InferenceSession and then on a sharded Session, and compares them."""

import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime

import graphshard

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
TEXTS = ["A short one.", "Sharding splits each weight among the ranks, and the work with it.", "é"]


def fastembed(folder):
    from fastembed import TextEmbedding
    from huggingface_hub import hf_hub_download

    for name in "config", "tokenizer", "tokenizer_config", "special_tokens_map":
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"{name}.json"), folder)

    def program():
        model = TextEmbedding(MINILM, folder / "cache", 1, specific_model_path=str(folder))
        return [np.stack(list(model.embed(texts))) for texts in (TEXTS, 4 * [50 * TEXTS[1]])]

    return "onnxruntime.InferenceSession", program


def optimum_features(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoConfig, AutoTokenizer

    AutoConfig.from_pretrained(MINILM).save_pretrained(folder)
    batch = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")

    def program():
        model, results = ORTModelForFeatureExtraction.from_pretrained(folder).to("cpu"), []
        for model.use_io_binding in False, True:
            results.append(model(**batch).last_hidden_state.numpy())
        return results

    return "optimum.onnxruntime.modeling.InferenceSession", program


def optimum_causal_lm(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoConfig, AutoTokenizer

    AutoConfig.from_pretrained(GPT2).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS[:2], padding=True, return_tensors="pt")

    def program():
        model, results = ORTModelForCausalLM.from_pretrained(folder, use_cache=True), []
        for model.use_io_binding in False, True:
            made = model.generate(
                **batch, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
            )
            results += [made.sequences.numpy(), made.logits[-1].numpy()]
        return results

    return "optimum.onnxruntime.modeling_decoder.InferenceSession", program


def main(name, folder):
    def sharded(*arguments, **keywords):
        sessions.append(graphshard.Session(*arguments, **keywords, mesh="tp=2"))
        return sessions[-1]

    (constructor, program), sessions = globals()[name](Path(folder)), []
    onnxruntime.set_default_logger_severity(3)
    expected = program()
    with patch(constructor, sharded):
        actual = program()
    assert len(sessions) == 1
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


if __name__ == "__main__":
    main(*sys.argv[1:])
