"""Which image for my machine?"""
