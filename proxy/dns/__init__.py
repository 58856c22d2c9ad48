"""Egress by DNS name: learning which addresses a pod has been given for which names.

The agent only watches. A pod's look-ups never pass through it, so they take no longer, and go on while it is down.

    learner.py      chooses the pods to watch, and keeps what they learn in policy.learnt_names, which the tables follow
    exchanges.py    pairs the questions on a pod's link with their answers
    answers.py      reads an answer's addresses, and the names that lead to them
    journal.py      keeps what was learnt for the next agent
    unknown.py      sends a packet again, or refuses it, if the pod was quicker than the agent
"""
