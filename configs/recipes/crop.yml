# For digits, which a mirror changes.
steps:
  - crop: {padding: 4}
