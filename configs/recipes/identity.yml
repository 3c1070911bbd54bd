# The image itself, for checking a wrapper against its base.
steps: []
