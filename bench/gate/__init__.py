"""The regression gate: did a change make a case slower, and where?"""
