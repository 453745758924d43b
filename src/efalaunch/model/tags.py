"""The tags that are a cluster's state on AWS."""

PREFIX = "efalaunch:"
FORMAT_VERSION = "1"

# On everything that a launch makes, from the moment it is made.
CLUSTER = PREFIX + "cluster"
CLUSTER_ID = PREFIX + "id"
OWNER = PREFIX + "owner"
FORMAT = PREFIX + "format"

# On instances.
#: ISO 8601, UTC.
DEADLINE = PREFIX + "deadline"
#: The deadline that the node itself was last seen to keep. Absent until then.
DEADLINE_CONFIRMED = PREFIX + "deadline-confirmed"
#: How many nodes were asked for.
COUNT = PREFIX + "count"
#: A node's number is this plus its AMI launch index, so naming takes no call per node.
FIRST_NODE = PREFIX + "first-node"
ROUTE = PREFIX + "route"
LOGIN_USER = PREFIX + "login-user"
MARKET = PREFIX + "market"
#: US dollars for one node; absent where unknown.
HOURLY_USD = PREFIX + "hourly-usd"
