"""Write `files/`: the layers of a tiny Llama as AutoAWQ and AutoGPTQ quantize, pack and dequantize them.

Neither library is maintained, or imports as a whole beside today's transformers. So the tests read these files:

    pip install --no-deps --target FOLDER autoawq==0.2.9 auto-gptq==0.7.1
    cd tests && python -m models.write_files FOLDER
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import save_file
from support.other_formats import FILES, packed_llama

GROUP = 32
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
DESCRIPTIONS = {
    "awq": AWQ,
    "gptq": GPTQ,
    "gptq-act-order": GPTQ | {"sym": False, "desc_act": True},
    "gptq-int8": GPTQ | {"bits": 8},
}


def by_awq(layer, description):
    options = SimpleNamespace(group_size=GROUP, w_bit=4, zero_point=True)
    quantizer = import_module("awq.quantize.quantizer").AwqQuantizer
    layer.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(options, layer.weight.data)
    kind = import_module("awq.modules.linear.gemm").WQLinear_GEMM
    packed = kind.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    dequantize = import_module("awq.utils.packing_utils").dequantize_gemm
    return packed, dequantize(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T


def by_gptq(layer, description):
    gptq = import_module("auto_gptq.quantization.gptq").GPTQ(layer)
    gptq.quantizer.configure(description["bits"], perchannel=True, sym=description["sym"], mse=False)
    torch.manual_seed(0)  # layers that read the same input get the same act-order
    gptq.add_batch(torch.randn(1, 512, layer.in_features) * torch.rand(layer.in_features), None)
    with patch("torch.cuda.synchronize"):
        rounding = gptq.fasterquant(group_size=GROUP, actorder=description["desc_act"])
    kind = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = kind(description["bits"], GROUP, layer.in_features, layer.out_features, bias=False)
    packed.pack(layer, *rounding)
    packed.autogptq_cuda_available = False
    return packed, packed(torch.eye(layer.in_features).half()).T


def main(folder):
    sys.modules["datasets"] = MagicMock()  # only for calibration
    for name in ("awq", "auto_gptq", "auto_gptq.nn_modules"):  # without their `__init__`, which imports every model
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(folder, *name.split(".")))]
    for name, description in DESCRIPTIONS.items():
        tensors = {}
        for stem, layer in packed_llama().named_modules():
            if stem.endswith("_proj"):
                packed, floats = (by_awq if name == "awq" else by_gptq)(layer, description)
                tensors |= packed.state_dict(prefix=f"{stem}.") | {f"{stem}.weight": floats}
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, FILES / f"{name}.safetensors", {"quantization_config": json.dumps(description)})


if __name__ == "__main__":
    main(*sys.argv[1:])
