"""The intermediate representation: values, nodes, types, and how they print."""
