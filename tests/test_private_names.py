"""The private names of libraries that we use. Each stays in the files listed here, and must still be in its library."""

import ast
import importlib
import inspect
import re

import pytest

from stillhouse.files import bundled

PACKAGE = bundled.ROOT / "trainer/stillhouse"
ZERO, ZERO_MODULE = "engine/backends/zero.py", "deepspeed.runtime.zero.stage_1_and_2"
# name: the library module that has it, and our files that use it
PRIVATE = {
    "_hp_mapping": (ZERO_MODULE, ZERO),
    "_index_in_param_group": ("deepspeed.utils.mixed_precision_linkage", ZERO),
    "_release_ipg_buffers": (ZERO_MODULE, ZERO),
    "_wait_for_offload_copies": (ZERO_MODULE, ZERO),
    "__compatible_ops__": ("deepspeed.ops", "engine/ranks.py"),
    "_reset_state": ("accelerate.state", ZERO),
    "_attn_implementation": ("transformers.configuration_utils", "models/kernels/attention.py"),
    "_from_model_config": ("transformers.generation.configuration_utils", "tasks/language_export.py"),
    "_apply": ("torch.nn.modules.module", "models/modeling_stillhouse.py"),
    "_is_hf_initialized": ("transformers.modeling_utils", "models/modeling_stillhouse.py"),
    "_keep_in_fp32_modules": (
        "transformers.modeling_utils",
        "models/overflow.py",
        "tasks/distill_hidden/comfyui_file.py",
    ),
    "_from_config": ("transformers.modeling_utils", "models/frozen.py"),
    "_get_dtype_plan": ("transformers.modeling_utils", "models/frozen.py"),
    "_config": ("torch.fx.experimental", "models/kernels/compiling.py"),
    "_dynamo": ("torch", "training/kernels.py"),
    "_is_avx512_bf16_supported": ("torch.cpu", "engine/precision.py"),
    "_scaled_dot_product_flash_attention_for_cpu": ("torch", "models/kernels/cpu_attention.py"),
    "_foreach_div_": ("torch", "engine/backends/plain.py"),
    "_foreach_norm": ("torch", "engine/backends/plain.py", "health/updates.py"),
}
# These have no underscore, and are no more stable. Python would let us set one that is gone, without a word.
UNDOCUMENTED = {
    ZERO_MODULE: "check_grad_overflow check_overflow ipg_buckets extra_large_param_to_reduce params_already_reduced "
    "all_grad_tensors override_loss_scale single_partition_of_fp32_groups",
    "transformers.integrations.sdpa_attention": "use_gqa_in_sdpa",
    "transformers.core_model_loading": "revert_weight_conversion rename_source_key dot_natural_key add_tensor",
    "transformers.conversion_mapping": "get_model_conversion_mapping",
    "transformers.modeling_utils": "all_tied_weights_keys can_record_outputs",
    "transformers.utils.output_capturing": "capture_initial_hidden_state",
    "wandb.sdk.lib.wbauth": "read_netrc_auth",
    "peft.tuners.lora.layer": "lora_A lora_B lora_dropout scaling base_layer",
    "peft.tuners.tuners_utils": "disable_adapters merged",
}
PYTHONS_OWN = re.compile(r"_replace|_exit|__(?!compatible)\w+__")


def has(module_name, name):
    """Whether the module defines it, or assigns it. A mention in a comment or a string does not count."""
    pytest.importorskip(module_name.partition(".")[0])  # Windows has no DeepSpeed
    module = importlib.import_module(module_name)
    if hasattr(module, name):
        return True
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
        if name == (getattr(node, "attr", getattr(node, "id", None)) if is_assigned else getattr(node, "name", None)):
            return True
    return False


def test_no_other_private_name_is_used():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            is_private = (
                isinstance(node, ast.Attribute) and node.attr[0] == "_" and not PYTHONS_OWN.fullmatch(node.attr)
            )
            if is_private and ast.unparse(node.value) != "self":
                found.setdefault(node.attr, set()).add(file.relative_to(PACKAGE).as_posix())
    assert found == {name: set(files) for name, (_, *files) in PRIVATE.items()}


@pytest.mark.parametrize("name", PRIVATE)
def test_the_library_still_has_the_private_name(name):
    assert has(PRIVATE[name][0], name)


@pytest.mark.parametrize(("module", "names"), UNDOCUMENTED.items(), ids=list(UNDOCUMENTED))
def test_the_library_still_has_the_undocumented_names(module, names):
    assert [name for name in names.split() if not has(module, name)] == []
