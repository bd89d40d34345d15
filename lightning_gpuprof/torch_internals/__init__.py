"""Every private torch API that we use, and every patch that we install."""
