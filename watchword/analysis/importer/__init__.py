"""Translates other engines' policies into Watchword's, so that the result never allows more than they do.

Rules cannot be translated one by one. Watchword's have no order and its Allows add up, while Calico's are ordered, and
a connection that two engines police must pass both. So the importer works out what each ServiceAccount may do, and then
writes rules that say so:

1. `engines` reads each engine's objects into chains of ordered rules (`model`).
2. `peer_classes` divides all peers into the classes that Watchword can tell apart, such as one ServiceAccount.
3. `evaluation` runs the chains for each ServiceAccount. A rule may or may not match, as when it has an HTTP condition
   or selects only some of an account's pods. So there are two results: what is surely allowed, and what may be.
4. `planner` chooses rules that allow no more than the first. `report` names the rules behind whatever is missing from
   the second. `name_planner` adds the Allows of DNS names.
5. `writer` writes the YAML.
"""
