"""The stack that joins the constructs of `efalaunch.cdk`."""
