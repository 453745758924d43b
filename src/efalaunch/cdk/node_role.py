"""What the nodes themselves may do."""

import jsii
from aws_cdk import Aws
from aws_cdk import aws_iam as iam
from constructs import Construct

from efalaunch.cdk.nag import accept

CONDA_BUCKET = "aws-ml-conda"
SESSION_MANAGER = "AmazonSSMManagedInstanceCore"
_PULL = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]


@jsii.implements(iam.IGrantable)
class NodeRole(Construct):
    """A role and instance profile for Session Manager, the aws-ml-conda bucket and ECR pulls.

    Neither has a fixed name: IAM is global, and each region's stack needs its own.
    Grants take the construct itself: `bucket.grant_read(nodes)`.
    """

    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        bucket = f"arn:{Aws.PARTITION}:s3:::{CONDA_BUCKET}"
        reading = [
            iam.PolicyStatement(actions=["s3:ListBucket"], resources=[bucket]),
            iam.PolicyStatement(actions=["s3:GetObject"], resources=[f"{bucket}/*"]),
        ]
        # Any account and region: AWS keeps its Deep Learning Containers in accounts of its own.
        repositories = f"arn:{Aws.PARTITION}:ecr:*:*:repository/*"
        pulling = [
            iam.PolicyStatement(actions=["ecr:GetAuthorizationToken"], resources=["*"]),
            iam.PolicyStatement(actions=_PULL, resources=[repositories]),
        ]
        self.role = iam.Role(
            self,
            "Role",
            description="efalaunch nodes",
            assumed_by=iam.ServicePrincipal("ec2.amazonaws.com"),
            managed_policies=[iam.ManagedPolicy.from_aws_managed_policy_name(SESSION_MANAGER)],
            inline_policies={
                "ReadCondaChannel": iam.PolicyDocument(statements=reading),
                "PullImages": iam.PolicyDocument(statements=pulling),
            },
        )
        accept(
            self.role,
            f"IAM4[Policy::arn:{Aws.PARTITION}:iam::aws:policy/{SESSION_MANAGER}]",
            "AWS keeps this policy in step with what the Session Manager agent calls.",
        )
        accept(self.role, f"IAM5[Resource::{bucket}/*]", "Any package of the channel may be read.")
        accept(self.role, "IAM5[Resource::*]", "Logging in to ECR takes no ARN.")
        accept(self.role, f"IAM5[Resource::{repositories}]", "The image is chosen at run time.")
        self.profile = iam.CfnInstanceProfile(self, "Profile", roles=[self.role.role_name])
        #: `profile`, as constructs such as `ec2.LaunchTemplate` take it.
        self.instance_profile = iam.InstanceProfile.from_instance_profile_attributes(
            self, "ImportedProfile", instance_profile_arn=self.profile.attr_arn, role=self.role
        )

    @property
    def grant_principal(self) -> iam.IPrincipal:
        """The role."""
        return self.role
