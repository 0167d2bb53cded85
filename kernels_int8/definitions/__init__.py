"""What each kernel computes, in NumPy. Every native path equals these bit for bit."""
