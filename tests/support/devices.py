"""Stand-ins on the CPU for failures that only CUDA has. The messages are PyTorch's."""

import torch

DEVICE_ASSERT = "CUDA error: device-side assert triggered"
CUDNN_ERROR = "cudnn RNN backward can only be called in training mode"


class _Refusing(torch.overrides.TorchFunctionMode):
    """Makes the result of an LSTM refuse its backward pass where cuDNN's would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_evaluated = function is torch.lstm and not args[6]
        if is_evaluated and torch.backends.cudnn.enabled and result[0].requires_grad:
            result[0].grad_fn.register_prehook(_refuse)
        return result


def _refuse(_):
    raise RuntimeError(CUDNN_ERROR)


def like_cudnn():
    """Return a context in which every LSTM behaves as cuDNN's, also one that is replayed."""
    return _Refusing()
