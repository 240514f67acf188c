"""`doctor --self-test`: tiny random models that run every kernel and both back ends against references."""
