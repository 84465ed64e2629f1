"""What users build: the contract for node kinds, their options, flows and hand-wired graphs."""
