"""Values and derivatives on `Points`, as checked weights on the differences of near values.

`sites` holds one mesh and its searches. `patches` chooses each site's neighbours, and `taylor`
makes the weights of its derivatives. `interpolation` makes those for queries. `entry` keeps and
applies them, and `opaque` serves compilers and transforms.
"""
