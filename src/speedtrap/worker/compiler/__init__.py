"""All that touches torch's compiler: configs, private APIs, evidence, and its bisector."""
