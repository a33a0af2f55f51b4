"""The kernels, what each cannot do, and the choice between them."""
