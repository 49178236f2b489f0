# Mainstay as a SageMaker real-time endpoint. SageMaker itself probes /ping, and waits 30 s after SIGTERM.
#
#   terraform apply -var image="$IMAGE" -var role_arn="$ROLE_ARN"

terraform {
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
  }
}

variable "name" {
  description = "The endpoint's name"
  type        = string
  default     = "chat"
}

variable "image" {
  description = "Mainstay's image in ECR. With a digest, scaling out never starts another build"
  type        = string
}

variable "role_arn" {
  description = "The execution role"
  type        = string
}

variable "model_id" {
  description = "A model on the Hub, or an s3:// address"
  type        = string
  default     = "HuggingFaceTB/SmolLM2-135M-Instruct"
}

variable "secrets_arn" {
  description = "A secret that holds a JSON object of variables, such as HF_TOKEN. The role must be able to read it"
  type        = string
  default     = null
}

locals {
  settings = {
    HF_MODEL_ID                  = var.model_id
    MAINSTAY_CLOUDWATCH_ENDPOINT = var.name
    MAINSTAY_DRAIN_SECONDS       = "25"
  }
  # Only the secret's ARN, so its values are neither in Terraform's state nor shown by DescribeModel.
  secrets = var.secrets_arn == null ? {} : { MAINSTAY_SECRETS_ARN = var.secrets_arn }
}

# It has no name, so a change makes a new one while the old one still serves.
resource "aws_sagemaker_model" "this" {
  execution_role_arn = var.role_arn

  primary_container {
    image       = var.image
    environment = merge(local.settings, local.secrets)
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "aws_sagemaker_endpoint_configuration" "this" {
  name_prefix = "${var.name}-"

  production_variants {
    variant_name           = "AllTraffic"
    model_name             = aws_sagemaker_model.this.name
    instance_type          = "ml.g6.xlarge"
    initial_instance_count = 1
    # The default image needs this AMI's driver, for CUDA 13.
    inference_ami_version = "al2023-ami-sagemaker-inference-gpu-4-1"
    # The most that SageMaker allows. /ping is 503 until the model has been downloaded and loaded.
    container_startup_health_check_timeout_in_seconds = 3600

    routing_config {
      routing_strategy = "LEAST_OUTSTANDING_REQUESTS"
    }
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "aws_sagemaker_endpoint" "this" {
  name                 = var.name
  endpoint_config_name = aws_sagemaker_endpoint_configuration.this.name
}

output "endpoint_name" {
  value = aws_sagemaker_endpoint.this.name
}
