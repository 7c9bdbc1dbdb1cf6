"""What callers say, for the turn-taking benchmark. All of it is model-written or model-labelled."""

# The speaker stops to think at "|". About one in six stops after what could be a whole sentence.
PAUSED = """\
I would like to book a table for | four people on Friday.
Can you tell me how to get to the | central station?
My account number is | four seven two nine.
I was wondering if | you deliver on Sundays.
Please set a timer for | twenty minutes.
I need to change my | delivery address.
What is the weather like in | Edinburgh today?
I'd like a large coffee | with oat milk.
Could you remind me to | call the dentist tomorrow?
The problem is that | the screen stays black.
I tried restarting it, but | nothing happened.
We are going to need | two more chairs.
Send a message to my sister and | tell her I am late.
How much does it cost to send | a parcel to Canada?
I think it was | last Tuesday.
Book me a flight to Madrid | on the ninth of May.
I am looking for a | birthday present for my father.
Do you have anything | cheaper than that?
My name is | Margaret Wilson.
I can't come on Monday because | I have to work.
Play something by | the Rolling Stones.
Is it possible to | pay by card?
I ordered a blue | jacket last week.
Turn off the lights | in the kitchen.
What's the difference between | a frog and a toad?
I want to cancel | my subscription.
Add milk, eggs and | some butter to the list.
When does the next | train leave for Oxford?
If it rains tomorrow | can we move the booking?
I'm calling about | the bill that you sent me.
She told me that I should | ask for a refund.
My phone number is five five five | two one nine eight.
Could I speak to | someone in accounts?
It makes a strange noise when | I turn it on.
I'd like to know whether | the shop is open.
Let me think, um | maybe around seven.
Can you recommend | a good book about Rome?
I need a taxi | to the airport.
The meeting has been moved from | Monday to Wednesday.
Should I take the bus or | the underground?
I have been waiting since | nine this morning.
Tell me a story about a very | small dragon.
How many people live | in New Zealand?
I'd like to make an appointment with | Doctor Patel.
Actually I'm | not sure about that.
Why does my | laptop get so hot?
Transfer fifty pounds | to my savings account.
We will be arriving at | about half past six.
What I really want is | a room with a view.
Please translate this into | French for me.
I lost my card yesterday, so | I need a new one.
Where can I find | the nearest chemist?
The last time I | checked it was working.
I don't remember the name of | the hotel.
Wake me up at seven | on Saturday.
Would you be able to give me | a discount?
There seems to be an | error on my statement.
I'm allergic to nuts and also | to shellfish.
Who was the first | woman in space?
Could you please | repeat the last part?
I want to order two pizzas | and a salad.
It should have been delivered by | the end of the week.
Do you know where | I left my keys?
The one that I bought has | a broken handle.
Can I get | a receipt for that?
I'd rather have the fish than | the chicken.""".splitlines()

FINISHED = """\
What is it made of?
Yes.
Turn on the lights.
Four seven two nine.
Margaret Wilson.
What is the capital of France?
No.
Who are you talking to?
Set a timer for ten minutes.
Tomorrow at six.
I'd like to book a table for two.
Where do you come from?
Twenty five.
That's all, thank you.
Turn it off.
How much does it cost?
Edinburgh.
I think so.
What are you waiting for?
Play some jazz.
Okay.
My name is David Brown.
Can you say that again?
The blue one.
Tell me a joke.
Yes, I do.
What is this about?
Cancel my order.
Three.
Is the shop open on Sunday?
I don't know.
Doctor Patel.
Please log me in.
What time is it?
Sure.
I need a new card.
Nine thirty.
Who should I speak with?
Call my mother.
No, thanks.
I'd like that.
Why is the sky blue?
Friday.
Yes, it is.
Turn the volume up.
It stopped working last night.
One hundred and twelve.
Which platform does it leave from?
Hello.
Read me the news.
I would love to.
Do you deliver?
New York.
That is what I was looking for.
Stop.
How do I reset my password?
Two adults and one child.
Go on.
I'll pay by card.
Tell me who you are.
Maybe.
Add bread to my list.
What does it look like?
Sarah.
The parcel never arrived.
Goodbye.""".splitlines()

# Said while the assistant speaks. Hums are in phonemes, or the voice would spell them out.
BACKCHANNELS = ["[[mhˈmː]]", "[[ʌhˈʌ]]", "[[hˈmː]]", "Yeah.", "Okay.", "Right.", "I see.", "Oh, okay."]
INTERRUPTIONS = [
    "Stop.",
    "Wait, no.",
    "No.",
    "Hold on.",
    "Sorry, what?",
    "Okay, stop.",
    "Yeah, but I meant next Friday.",
    "Actually, can you make it for six people instead?",
]
