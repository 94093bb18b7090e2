"""The self-test's workload, and backends that each plant one known fault. It is no suite that users can name."""
