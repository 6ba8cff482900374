"""What an adapter says of its framework, so that JAX can call its functions."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .flatten import Spec
from .program import Indices

# A function from a list of a framework's tensors to a list of its tensors.
Native = Callable[[Sequence[Any]], list[Any]]


class Framework(abc.ABC):
    """What the bridge needs in order to differentiate a framework's functions.

    The methods run on the host, on any thread, and must not wait on JAX.

    Attributes:
        name: The framework's name, for messages.
        vectorised: Whether to `vmap` the user's function, or else to loop over points.
    """

    name: str
    vectorised: bool = True

    @abc.abstractmethod
    def describe(self, leaf: Any) -> Spec | None:
        """A tensor's spec, or `None` for any other leaf."""

    @abc.abstractmethod
    def run(self, fn: Native, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Call `fn` on tensors made of `arrays`, which are writable and its to keep.

        Every call starts here, so this is the place to set thread-local modes.
        """

    @abc.abstractmethod
    def pullback(
        self,
        fn: Native,
        inputs: Sequence[Any],
        wrt: Indices,
        used: Indices,
        again: bool,
    ) -> Native:
        """`cotangents of used -> gradients of wrt` at `inputs`, for repeated calls.

        It follows the framework's own complex convention, and gives zeros, not `None`,
        for an input with no influence. If `again`, it is being called within another
        `pullback` or `pushforward`, which will differentiate its results with respect
        to both `inputs` and the cotangents.
        """

    @abc.abstractmethod
    def pushforward(
        self,
        fn: Native,
        inputs: Sequence[Any],
        wrt: Indices,
        used: Indices,
        again: bool,
    ) -> Native:
        """`tangents of wrt -> tangents of used`, on the same terms as `pullback`."""

    @abc.abstractmethod
    def vmap(self, fn: Native, mapped: tuple[bool, ...]) -> Native:
        """Map `fn` over axis 0 of the `mapped` inputs, differentiably.

        `fn` is the user's function, or what `pullback` or `pushforward` returned. At
        least one input is mapped, and the batch is not empty.
        """

    def abstract(self, fn: Native, specs: Sequence[Spec]) -> None:
        """Call `fn` on tensors without values, if it rejects stand-in ones."""
        raise NotImplementedError
