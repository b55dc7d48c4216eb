"""One forward pass over packed tokens, with edits, hooks and captures as data.

`decoder` is the only loop over layers. At each hook site it calls the `context`, which applies the
`plan`'s edits and then lets the `observer` call Python hooks and capture the activation.
"""
