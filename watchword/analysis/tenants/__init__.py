"""Verdicts for a user who may read only some namespaces.

Such a user's answer has three values: allow, deny and unknown. Whenever it is allow or deny, an administrator would get
the same one. The modules build on each other in this order:

- snapshot holds the readable namespaces, with the excerpts that the issuer gives them.
- hidden_ends describes an end that the user may not read, by what is known of it.
- matching says whether a rule matches: yes, no or maybe.
- verdicts finds every answer that `decide` could give.
- pairs does that on every port.
- cases (for `explain`), matrix (for `matrix` and `diff`) and lint (for `check`) ask the commands' questions.
"""
