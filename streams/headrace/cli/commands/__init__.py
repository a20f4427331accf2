"""The commands, alone or in groups. catalog.py lists them with their help.

A command imports the core and the clients only when it runs, so that its help is quick.
"""
