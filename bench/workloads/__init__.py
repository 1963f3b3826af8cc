"""The inputs, weights and costs of each workload."""
