from headrace.kube.device_plugins.delivery import DELIVERERS, Delivery


async def deliver(api, command, recheck, agents):
    return await DELIVERERS[command.dialect](Delivery(api, command, recheck, agents))
