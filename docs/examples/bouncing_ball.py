"""Learn a ball's restitution from the times of its bounces, by gradient descent."""

import jax
import jax.numpy as jnp

import implicit_ad as iad

jax.config.update("jax_enable_x64", True)


def fall(t, y, restitution):
    speed = y[1]
    return jnp.stack([speed, -9.81 - 0.05 * speed])


def rebound(t, y, restitution):
    return jnp.stack([y[0], -restitution * y[1], y[2] + 1])


def bounce_times(restitution):
    """The state is the height, the speed and a count of the bounces."""
    field = lambda t, y, e: jnp.append(fall(t, y, e), 0.0)
    bounce = iad.Event(lambda t, y, e: y[0], direction=-1, reset=rebound, record=3)
    # A ball bounces infinitely often in a finite time, so stop at the top of the third.
    enough = iad.Event(lambda t, y, e: jnp.where(y[2] > 2.5, y[1], 1.0))
    y0, options = (
        jnp.array([2.0, 0, 0]),
        {"events": [bounce, enough], "solver": iad.Tsit5()},
    )
    return iad.odeint(field, y0, [0, 10], restitution, **options).records[0].t


def main():
    heard = bounce_times(0.8)
    loss = jax.jit(jax.value_and_grad(lambda e: jnp.mean((bounce_times(e) - heard) ** 2)))
    restitution = jnp.array(0.4)
    for step in range(31):
        value, gradient = loss(restitution)
        if step % 10 == 0:
            print(f"step {step:2}: loss {value:.2e}, restitution {restitution:.4f}")
        restitution -= 0.1 * gradient


if __name__ == "__main__":
    main()
