"""An Equinox module as a Keras layer."""

import re
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from ..._bridge import Weights, flatten
from ._call import Binder
from ._outward import invoke

_OUTLINE = "_implicit_ad_outline"


class _Handle(str):
    """A name for a value that Keras can neither look into nor save.

    Keras copies a model by saving and loading it. The saved name finds the value again,
    for as long as anything in this process holds the handle.
    """

    value: Any

    @classmethod
    def of(cls, value: Any) -> "_Handle":
        name = uuid.uuid4().hex
        handle = _handles[name] = cls(name)
        handle.value = value
        return handle

    @staticmethod
    def named(name: str) -> "_Handle":
        if (handle := _handles.get(name)) is None:
            raise ValueError(
                "A saved model holds a KerasLayer's weights but not its Equinox module. "
                "Build the model again and call model.load_weights(path)."
            )
        return handle

    def __deepcopy__(self, memo: Any) -> "_Handle":
        return self


_handles: weakref.WeakValueDictionary[str, _Handle] = weakref.WeakValueDictionary()


def _is_tensor(leaf: Any) -> bool:
    return keras.ops.is_tensor(leaf) or isinstance(leaf, keras.KerasTensor | np.ndarray)


@keras.saving.register_keras_serializable("implicit_ad")
class KerasLayer(keras.layers.Layer):
    """An Equinox module whose arrays are Keras weights.

    Floating-point arrays are trainable, and are named by their paths, such as
    `fn.layers.0.weight`. Integer and boolean arrays, and a layer's array options such
    as `mass`, are not trainable. The arrays are copied and keep their dtypes.

    Args:
        module: A callable Equinox module, such as one of this library's layers. It
            receives the layer's arguments as they are, so the whole batch at once.
        portable: As for `to_tf`. `jit_compile=True` and `model.export` need it.
        **options: Those of `keras.layers.Layer`, such as `name` and `trainable`.

    Example:
        ```python
        layer = KerasLayer(eqx.nn.Linear(2, 3, key=jax.random.key(0)))
        [weight.name for weight in layer.weights]  # weight, bias
        ```
    """

    def __init__(
        self, module: Callable[..., Any], *, portable: bool = False, **options: Any
    ) -> None:
        if isinstance(module, keras.layers.Layer | type) or not callable(module):
            raise TypeError(
                f"Expected an instance of a callable Equinox module, but got {module!r}."
            )
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                "KerasLayer needs Keras's TensorFlow backend, but it is running on "
                f"{keras.backend.backend()}. Set KERAS_BACKEND=tensorflow."
            )
        # Keras would otherwise round float64 arguments to float32.
        super().__init__(**{"autocast": False, **options})
        self.supports_jit = portable
        weights, arrays = Weights.split(module)
        self._binder = Binder(weights.call, portable)
        copies = list(map(np.array, arrays))
        self._source = _Handle.of(lambda: weights.combine(copies))
        entries = zip(weights.paths, copies, weights.trainable, strict=True)
        self._arrays = [self._add_array(*entry) for entry in entries]
        self.built = True

    def _add_array(self, path: Sequence[str], array: np.ndarray, trainable: bool) -> Any:
        return self.add_weight(
            name=re.sub(r"[^\w.]", "_", ".".join(path), flags=re.ASCII),
            shape=array.shape,
            dtype=array.dtype.name,
            initializer=lambda shape, dtype: array,
            trainable=trainable,
            autocast=False,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras refuses arguments that mix tensors with other values, so hide those.
        own = {k: kwargs.pop(k) for k in ("training", "mask", _OUTLINE) if k in kwargs}
        if _OUTLINE in own:
            own[_OUTLINE] = _Handle.named(own[_OUTLINE])
        tensors, outline = flatten((args, kwargs), _is_tensor)
        if all(leaf is None for leaf in outline.static):
            return super().__call__(*args, **kwargs, **own)
        return super().__call__(*tensors, **own, **{_OUTLINE: _Handle.of(outline)})

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the Equinox module, as `to_tf` would, with the current weights."""
        if hidden := kwargs.pop(_OUTLINE, None):
            args, named = hidden.value.unflatten(args)
            kwargs |= named
        return invoke(self._binder, ("__call__", self._arrays, args, kwargs), {})

    def solve(self, *args: Any, **kwargs: Any) -> Any:
        """Call a layer's `solve`, which returns the whole `Solution`."""
        return invoke(self._binder, ("solve", self._arrays, args, kwargs), {})

    def get_config(self) -> dict[str, Any]:
        """The options, and a name for the module, which is code and is not saved."""
        own = {"portable": self.supports_jit, "autocast": self.autocast}
        return {**super().get_config(), **own, "source": self._source}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KerasLayer":
        """A new layer with the module's first weights, in the process that made it."""
        options = dict(config)
        source = _Handle.named(options.pop("source", ""))
        return cls(source.value(), **options)
