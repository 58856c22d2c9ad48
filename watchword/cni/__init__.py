"""The chained CNI plugin (Rust, in plugin/), and its installation on a node."""
