"""Whether compiled behaves as eager does: the rules, the comparison, and the references."""
