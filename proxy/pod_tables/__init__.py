"""Pod tables: enforcing policy inside a pod, where its traffic may not pass the node table.

policy/nftables/pod_layout.py explains the rules. Here, table.py keeps one pod's table in the kernel, first_contact.py
answers its first contacts, flows.py lists its flows, cut.py cuts the denied ones, and reviewer.py runs that after each
change. node.py decides which pods have a table, peer_limit.py bounds their peers, and element_writes.py changes many
tables at once.
"""
