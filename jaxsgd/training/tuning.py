import jax


def tuned(f, *a):
    return f(*a)


def per_worker(f, params, *a):
    if any(x.ndim > 2 for x in jax.tree.leaves(params)):
        f = jax.custom_batching.sequential_vmap(f)
    return f(params, *a)
