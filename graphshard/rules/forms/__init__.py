"""Parts of local forms that several families of ops share."""
