"""Real models and data, fetched or built when they are needed."""

import warnings

import numpy as np


def resnet18(pretrained=True):
    """timm's resnet18.a1_in1k, whose weights come from the Hugging Face hub."""
    import torch
    from torch import nn

    def conv(inputs, outputs, size, stride):
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
            self.conv2, self.bn2 = conv(outputs, outputs, 3, 1), nn.BatchNorm2d(outputs)
            shortcut = (conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
            self.downsample = nn.Sequential(*shortcut[: 2 * (stride - 1)])

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    model = nn.Sequential()
    parts = {"conv1": conv(3, 64, 7, 2), "bn1": nn.BatchNorm2d(64), "act1": nn.ReLU()}
    parts["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        first = Block(max(width // 2, 64), width)
        parts[f"layer{stage}"] = nn.Sequential(first, Block(width, width))
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    for name, part in parts.items():
        model.add_module(name, part)
    if pretrained:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        model.load_state_dict(load_file(weights))
    return model.eval().requires_grad_(False).to(torch.float32)


def export_resnet18(path):
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            resnet18(),
            (torch.zeros(1, 3, 224, 224),),
            path,
            input_names=["image"],
            output_names=["scores"],
            dynamic_axes={"image": {0: "batch"}, "scores": {0: "batch"}},
            dynamo=False,
        )
    return path


def minilm_file():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def photograph():
    """scikit-learn's photograph of a pagoda, as ImageNet models want it."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    image = Image.fromarray(load_sample_image("china.jpg")[:, :427]).resize((224, 224))
    scaled = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], np.float32)


def onnx_runtime(model, inputs):
    """ONNX Runtime's outputs by name, for a file or for bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))
