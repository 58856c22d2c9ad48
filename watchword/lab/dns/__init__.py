"""A lab's DNS: a resolver behind the Service kube-system/kube-dns, which knows Services and declared outside names."""
